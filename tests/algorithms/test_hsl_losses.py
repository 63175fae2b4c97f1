"""HSL's losses against a NumPy reference that follows docs/hsl.md, one episode at a time."""

from itertools import permutations

import numpy as np
import pytest
from scipy.stats import entropy

from tests.algorithms import reference
from tests.support import make_algorithm, make_small_config

SKILL_COUNT, INTERVAL, SKILL_SCALE, TEMPERATURE = 4, 3, 0.7, 0.2
BETA_S, BETA_M, ALPHA_1, ALPHA_2 = 1.5, 0.8, 0.6, -0.3
OVERRIDES = (
    "algo=hsl",
    f"algo.skills={SKILL_COUNT}",
    f"algo.interval={INTERVAL}",
    f"algo.skill_scale={SKILL_SCALE}",
    f"algo.temperature={TEMPERATURE}",
    f"algo.beta_s={BETA_S}",
    f"algo.beta_m={BETA_M}",
    f"algo.alpha_1={ALPHA_1}",
    f"algo.alpha_2={ALPHA_2}",
)


def compute_embeddings(auto_encoder):
    return reference.apply_mlp(auto_encoder["encoder"], np.eye(SKILL_COUNT))


def normalise_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def compute_mlp_value(selector, history, embedding):
    encoding = reference.relu(reference.apply_linear(selector["encoding"], history))
    inputs = np.concatenate([encoding, np.tile(embedding, (*history.shape[:2], 1))], axis=-1)
    joint = reference.relu(reference.apply_linear(selector["joint"], inputs))
    return reference.apply_linear(selector["value"], joint)[..., 0]


def compute_dot_value(selector, history, embedding):
    return np.sum(reference.apply_mlp(selector["query"], history) * embedding, axis=-1)


def compute_values(agent, embeddings, episode, selector):
    """Q^s_i(z), indexed [t, i, z], and Q_i(a | z), indexed [t, i, z, a]."""
    history = reference.unroll_trunk(agent["trunk"], episode.build_inputs())
    compute_value = {"mlp": compute_mlp_value, "dot": compute_dot_value}[selector]
    head, selector_q, policy_q = agent["policy"], [], []
    for embedding in embeddings:
        selector_q.append(compute_value(agent["selector"], history, embedding))
        scaled = SKILL_SCALE * embedding
        kernel = head["kernel"] + np.einsum("e,eha->ha", scaled, head["kernel_offset"])
        policy_q.append(history @ kernel + head["bias"] + scaled @ head["bias_offset"])
    return np.stack(selector_q, axis=2), np.stack(policy_q, axis=2)


def compute_agent_bonus(agent, episode):
    """B_i(z), indexed [t, i, z]."""
    inputs = episode.build_inputs()
    history = reference.unroll_trunk(agent["trunk"], inputs)
    return reference.apply_linear(agent["bonus"], np.concatenate([history, inputs[..., -3:]], -1))


def make_episodes_with_deaths(env):
    stored, episodes = reference.make_random_episodes(env.spec, SKILL_COUNT, INTERVAL)
    alive = np.random.default_rng(0).random(stored.frames.alive.shape) < 0.7
    alive[..., 1] |= ~alive.any(axis=-1)
    return stored._replace(frames=stored.frames._replace(alive=alive)), episodes, alive


def compute_entropies(selector_q, policy_q, available, skill):
    """One step's entropies, from the joint p(s, z, a). The arguments cover the living agents."""
    p_skill = reference.softmax(selector_q / TEMPERATURE)
    p_action = reference.softmax(np.where(available[:, None], policy_q / TEMPERATURE, -np.inf))
    joint = p_skill[..., None] * p_action / len(skill)

    def compute_marginal_entropy(*summed_axes):
        return entropy(joint.sum(axis=summed_axes).ravel())

    return {
        "skill": compute_marginal_entropy(0, 2),
        "selector": compute_marginal_entropy(2) - compute_marginal_entropy(1, 2),
        "action": compute_marginal_entropy() - compute_marginal_entropy(2),
        "posterior": compute_marginal_entropy() - compute_marginal_entropy(1),
        "team": entropy(np.bincount(skill)),
    }


def compute_td_errors(episode, mixers, q, target_q, choice, allowed, reward, interval, td_lambda):
    """Double-Q TD(lambda) errors at each decision, with discounting inside an interval."""
    errors, next_return = [], None
    for start in reversed(range(0, episode.length, interval)):
        end = min(start + interval, episode.length)
        best = reference.gather(target_q[end], reference.masked_argmax(q[end], allowed[end]))
        bootstrap = reference.apply_qmix(mixers[1], best, episode.state[end])
        if end < episode.length:
            bootstrap = (1 - td_lambda) * bootstrap + td_lambda * next_return
        elif not episode.timed_out:
            bootstrap = 0
        discounts = reference.GAMMA ** np.arange(end - start + 1)
        next_return = discounts @ [*reward[start:end], bootstrap]
        value = reference.apply_qmix(
            mixers[0], reference.gather(q[start], choice[start]), episode.state[start]
        )
        errors.append(value - next_return)
    return errors


def select_skill_values(policy_q, episode):
    """Q_i(a | z) for the stored skill z of each step."""
    return np.take_along_axis(policy_q, episode.get_skills()[..., None, None], axis=2)[:, :, 0]


@pytest.mark.parametrize(
    ("selector", "selector_bonus", "centre", "td_lambda"),
    [
        ("mlp", "policy", True, 0),
        ("mlp", "team", True, 0.6),
        ("dot", "policy", False, 0.6),
        ("mlp", "team", False, 0),
    ],
)
def test_td_losses_and_bonuses_match_reference(selector, selector_bonus, centre, td_lambda):
    overrides = (f"algo.selector_bonus={selector_bonus}", f"algo.centre={centre}")
    overrides += (f"algo.selector={selector}",)
    config = make_small_config("Noise", *OVERRIDES, *overrides, f"td_lambda={td_lambda}")
    env, hsl, model = make_algorithm(config)
    stored, episodes, alive = make_episodes_with_deaths(env)

    # The target network also reads the online embeddings.
    embeddings = normalise_rows(compute_embeddings(reference.get_weights(model, "encoder")[0]))
    agents = reference.get_weights(model, "main", "agent")
    values = [[compute_values(a, embeddings, e, selector) for a in agents] for e in episodes]
    steps = [
        compute_entropies(*(x[t][alive[index, t]] for x in (*online, e.available, e.skill)))
        for index, (e, (online, _)) in enumerate(zip(episodes, values, strict=True))
        for t in range(e.length)
    ]
    # These arrays hold the steps of all episodes, concatenated.
    h = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    time = np.concatenate([np.arange(e.length) for e in episodes])
    task_reward = np.concatenate([e.reward for e in episodes])
    bonuses = {
        "policy": BETA_M * (h["skill"] + ALPHA_1 * h["action"] - ALPHA_2 * h["posterior"]),
        "selector": BETA_S * h["team" if selector_bonus == "team" else "selector"],
    }

    expected_metrics = {f"entropy_{name}": value.mean() for name, value in h.items()}
    expected_metrics["reward_task"] = task_reward.mean()
    errors = {"policy": [], "selector": []}
    for level, interval in (("policy", 1), ("selector", INTERVAL)):
        is_decision = time % interval == 0
        baseline = bonuses[level][is_decision].mean() if centre else 0
        bonus = np.where(is_decision, bonuses[level] - baseline, 0)
        expected_metrics[f"reward_{level}_bonus"] = np.abs(bonus[is_decision]).mean()
        rewards = np.split(task_reward + bonus, np.flatnonzero(time == 0)[1:])
        mixers = reference.get_weights(model, "main", f"{level}_mixer")
        for e, both_values, reward in zip(episodes, values, rewards, strict=True):
            if level == "policy":
                q = [select_skill_values(policy_q, e) for _, policy_q in both_values]
                choice, allowed = e.action, e.available
            else:
                q = [selector_q for selector_q, _ in both_values]
                choice, allowed = e.skill, [True] * (e.length + 1)
            errors[level].append(
                compute_td_errors(e, mixers, *q, choice, allowed, reward, interval, td_lambda)
            )

    losses = reference.compute_losses(hsl.losses, hsl, env, model, stored)
    expected = {
        level: reference.compute_mean_square(np.concatenate(errors[level])) for level in errors
    }
    assert losses.terms == pytest.approx(expected, rel=1e-4)
    metrics = {name: losses.metrics[name] for name in expected_metrics}
    assert metrics == pytest.approx(expected_metrics, rel=1e-4)
    episode_errors = [reference.compute_mean_square(episode) for episode in errors["policy"]]
    np.testing.assert_allclose(losses.episode_errors, episode_errors, rtol=1e-4)


def test_agent_bonus_matches_reference():
    overrides = ("algo.selector_bonus=agent", "td_lambda=0.6")
    env, hsl, model = make_algorithm(make_small_config("Noise", *OVERRIDES, *overrides))
    stored, episodes, alive = make_episodes_with_deaths(env)
    embeddings = normalise_rows(compute_embeddings(reference.get_weights(model, "encoder")[0]))
    agents = reference.get_weights(model, "main", "agent")
    mixers = reference.get_weights(model, "main", "selector_mixer")

    bonus_errors, td_errors = [], []
    for index, e in enumerate(episodes):
        bonus = compute_agent_bonus(agents[0], e)
        for t in range(e.length):
            living = np.flatnonzero(alive[index, t])
            errors = [
                bonus[t, i, z] + np.log(1 + sum(e.skill[t, j] == z for j in living if j != i))
                for i in living
                for z in range(SKILL_COUNT)
            ]
            bonus_errors.append(reference.compute_mean_square(errors))
        # The bonus selects the target's skill, and enters neither the values nor the reward.
        q = [compute_values(agent, embeddings, e, "mlp")[0] for agent in agents]
        allowed = np.eye(SKILL_COUNT, dtype=bool)[(q[0] + BETA_S * bonus).argmax(axis=-1)]
        td_errors += compute_td_errors(e, mixers, *q, e.skill, allowed, e.reward, INTERVAL, 0.6)

    terms = reference.compute_losses(hsl.losses, hsl, env, model, stored).terms
    expected = [np.mean(bonus_errors), reference.compute_mean_square(td_errors)]
    assert [terms["agent_bonus"], terms["selector"]] == pytest.approx(expected, rel=1e-4)


def test_encoder_losses_match_reference():
    scales = ("algo.reward_decoder_scale=7", "algo.cosine_scale=0.3")
    env, hsl, model = make_algorithm(make_small_config("Noise", *OVERRIDES, *scales))
    stored, episodes = reference.make_random_episodes(env.spec, SKILL_COUNT, INTERVAL)
    auto_encoder, _ = reference.get_weights(model, "encoder")
    embeddings = compute_embeddings(auto_encoder)

    obs_errors, reward_errors = [], []
    for e in episodes:
        for t, agent in np.ndindex(e.skill.shape):
            others = np.eye(SKILL_COUNT)[e.skill[t]]
            others[agent] = 0
            context = reference.apply_mlp(
                auto_encoder["context"], np.append(e.obs[t, agent], others)
            )
            inputs = np.append(context, embeddings[e.skill[t, agent]])
            next_obs = reference.apply_mlp(auto_encoder["obs_decoder"], inputs)
            obs_errors.append(np.sum((next_obs - e.obs[t + 1, agent]) ** 2))
            reward_errors.append(
                reference.apply_mlp(auto_encoder["reward_decoder"], inputs) - e.reward[t]
            )
    cosines = [first @ second for first, second in permutations(normalise_rows(embeddings), 2)]

    losses = reference.compute_losses(hsl.compute_encoder_losses, hsl, env, model, stored)
    expected = {
        "obs_decoder": np.mean(obs_errors),
        "reward_decoder": 7 * reference.compute_mean_square(reward_errors),
        "cosine": 0.3 * np.mean(cosines),
    }
    assert losses.terms == pytest.approx(expected, rel=1e-4)
