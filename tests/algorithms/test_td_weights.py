"""`compute_td_weights` reaches every TD loss of the algorithms that do not derive from QMIX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import collect_sequences, make_algorithm, make_sequence_batch, make_small_config


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hsl", "rode", "hsd", "cds"])
def test_constant_weights_scale_only_the_td_losses(name):
    config = make_small_config("Noise", f"algo={name}", "sequence_length=5")
    env, algorithm, model = make_algorithm(config)
    collector, rollouts = collect_sequences(env, algorithm, model, 2)

    @jax.jit
    def compute_terms(model, rollouts, weight):
        algorithm.compute_td_weights = lambda model, batch, values, _: jnp.full_like(values, weight)
        batch = make_sequence_batch(collector, rollouts)
        return algorithm.losses(model, batch, jax.random.key(0)).terms

    unweighted, weighted = (compute_terms(model, rollouts, weight) for weight in (1.0, 3.0))
    td_terms = {"td"} if name == "cds" else {"policy", "selector"}
    assert all(unweighted[term] > 0 for term in td_terms)
    for term, value in unweighted.items():
        np.testing.assert_allclose(weighted[term], value * (3 if term in td_terms else 1), 1e-5)
