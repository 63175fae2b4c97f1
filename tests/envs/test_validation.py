"""The checks that both adapters share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsl_jax.envs.cooperation import compute_correlations, validate_cooperative
from hsl_jax.envs.validation import resolve_factory
from hsl_jax.errors import UserError

SHAPE = (64, 2, 25)  # pairs, episodes per pair, steps


def validate_rewards(*agent_rewards):
    validate_cooperative("task", "abc"[: len(agent_rewards)], [np.stack(agent_rewards, -1)])


def test_correlations_match_hand_computed_values():
    rewards = np.zeros((1, 2, 2, 3))
    rewards[0, 0] = [[1, -2, 0], [1, -2, 3]]  # increments: (1, 0), (-2, 0) and (0, 3)
    np.testing.assert_allclose(compute_correlations(rewards), [[[1, -1, 0], [-1, 1, 0], [0, 0, 1]]])


@given(seed=st.integers(0, 2**32), density=st.sampled_from([0.02, 0.5, 1]))
def test_independent_autocorrelated_rewards_are_accepted(seed, density):
    rng = np.random.default_rng(seed)
    rewards = rng.normal(size=(3, *SHAPE)).cumsum(-1) * (rng.random((3, *SHAPE)) < density)
    validate_rewards(*rewards)


@given(seed=st.integers(0, 2**32), offset=st.floats(-100, 100), scale=st.floats(0.01, 100))
def test_opposed_rewards_are_rejected_at_any_offset_and_scale(seed, offset, scale):
    shared, individual = np.random.default_rng(seed).normal(size=(2, *SHAPE))
    with pytest.raises(UserError, match="'a' and 'c' have correlation -"):
        validate_rewards(shared, np.ones(SHAPE), offset + scale * (individual - shared))


def test_alternation_that_does_not_depend_on_actions_is_accepted():
    is_turn = np.random.default_rng(0).random((64, 1, 25)).repeat(2, axis=1) < 0.5
    validate_rewards(1.0 * is_turn, 1.0 * ~is_turn)


@pytest.mark.parametrize(
    "task",
    [
        "subprocess.run",
        "subprocess.Popen",
        "os.system",
        "os.makedirs",
        "yaml.unsafe_load",
        "hsl_jax.runtime.command_line.run_command",
        "json",
    ],
)
def test_unrelated_callable_is_not_a_factory(task):
    with pytest.raises(UserError, match="is not a class or factory"):
        resolve_factory(task, "PettingZoo")
