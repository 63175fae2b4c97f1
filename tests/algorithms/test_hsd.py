import numpy as np
import pytest

from hsl_jax import UserError, load_config
from tests.algorithms import reference
from tests.support import make_algorithm, make_small_config


def unroll_lstm(weights, inputs):
    h = c = np.zeros_like(inputs[0])
    for x in inputs:
        i, f, g, o = (
            reference.apply_linear(weights[f"input_{k}"], x) + h @ weights[f"hidden_{k}"]
            for k in "ifgo"
        )
        c = reference.sigmoid(f) * c + reference.sigmoid(i) * np.tanh(g)
        h = reference.sigmoid(o) * np.tanh(c)
        yield h


def decode_segment(decoder, segment):
    x = reference.relu(reference.apply_linear(decoder["encoder"], segment[1:] - segment[:-1]))
    outputs = [
        list(unroll_lstm(decoder["forward"], x)),
        list(unroll_lstm(decoder["backward"], x[::-1])),
    ]
    return reference.softmax(
        reference.apply_linear(decoder["head"], np.concatenate(outputs, axis=-1).mean(0))
    )


def test_losses_and_intrinsic_reward_match_reference():
    overrides = "algo=hsd algo.skills=5 algo.interval=3 algo.decoder_hidden=6 td_lambda=0"
    env, hsd, model = make_algorithm(make_small_config("Noise", *overrides.split()))
    stored, episodes = reference.make_random_episodes(env.spec, num_skills=5, interval=3)
    decoder, _ = reference.get_weights(model, "main", "decoder")

    def compute_policy_errors(e, reward):
        inputs = np.concatenate([e.build_inputs(), np.eye(5)[e.get_skills()]], axis=-1)
        q, target_q = (
            reference.compute_q_values(w, inputs)
            for w in reference.get_weights(model, "main", "policy")
        )
        best = reference.gather(target_q, reference.masked_argmax(q, e.available))
        return e.compute_td_errors(
            lambda t: reference.gather(q[t], e.action[t]), lambda t: best[t], reward
        )

    def compute_selector_errors(e):
        times = [*range(0, e.length, 3), e.length]
        values = (
            dict(zip(times, reference.compute_q_values(w, e.build_inputs()[times]), strict=True))
            for w in reference.get_weights(model, "main", "selector")
        )
        mixers = reference.get_weights(model, "main", "mixer")
        return reference.compute_qmix_errors(e, mixers, *values, e.skill, [True] * 8, interval=3)

    probabilities, policy, selector = [], [], []
    for e in episodes:
        reward = np.tile(0.6 * e.reward[:, None], 3)
        for last in range(2, e.length, 3):
            segment = e.build_inputs(agent_ids=False)[last - 2 : last + 1]
            probabilities.append(reference.gather(decode_segment(decoder, segment), e.skill[last]))
            reward[last] += 0.4 * probabilities[-1]
        policy += compute_policy_errors(e, reward)
        selector += compute_selector_errors(e)

    losses = reference.compute_losses(hsd.losses, hsd, env, model, stored)
    expected = {
        "policy": reference.compute_mean_square(policy),
        "selector": reference.compute_mean_square(selector),
        "decoder": -np.mean(np.log(probabilities)),
    }
    assert losses.terms == pytest.approx(expected, rel=1e-4)
    assert losses.metrics["reward_intrinsic"] == pytest.approx(np.mean(probabilities), rel=1e-4)


def test_paper_recipe_matches_pymarl_port():
    algo = load_config(config="smac_mmm2", algo="hsd").algo
    assert (algo.skills, algo.interval, algo.alpha, algo.decoder_hidden) == (8, 10, 0.6, 32)


def test_interval_of_one_is_rejected():
    with pytest.raises(UserError, match="interval=1: should be greater than 1"):
        load_config("config=smax_mmm2", "algo=hsd", "algo.interval=1")
