"""Runs every example in docs/extending.md, and compares its tables with the code."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax import RunFolder, load_config, run_sweep, run_training
from hsl_jax.data.batch import Batch
from hsl_jax.envs.base import EnvSpec, SingleEnvironment
from hsl_jax.steps import Inputs, Steps
from tests.algorithms import reference
from tests.games import make_outcome, make_shared_observation
from tests.support import get_small_overrides, make_algorithm, make_episode_batch, make_small_config

pytestmark = pytest.mark.usefixtures("hash_prng")

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
*EXAMPLE_BLOCKS, PYTEST_COMMAND = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
EXAMPLES = {
    re.search(r"algo=(\w+)\.", command)[1]: (source, command)
    for source, command in zip(EXAMPLE_BLOCKS[::2], EXAMPLE_BLOCKS[1::2], strict=True)
}
PENALTY_METRICS = {"reactive": "loss_shrink", "weighted": "loss_weights"}


class MatrixGame(SingleEnvironment):
    """The one-step game of Son et al. (2019), whose payoffs no monotonic mixer represents."""

    spec = EnvSpec(2, 3, obs_size=1, state_size=1, max_steps=1, has_wins=True)

    def reset_one(self, key):
        return jnp.int32(0), make_shared_observation(self.spec, jnp.ones(1))

    def step_one(self, state, actions, key):
        payoff = jnp.array([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])[actions[0], actions[1]]
        return *self.reset_one(key), make_outcome(payoff / 8, True, won=payoff == 8)


@pytest.fixture
def install_example(tmp_path, monkeypatch):
    """Makes an example importable, and returns the `algo` overrides of its command."""

    def install_example(module_name):
        source, command = EXAMPLES[module_name]
        (tmp_path / f"{module_name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, module_name, raising=False)
        overrides = command.removeprefix("python -m hsl_jax.train").split()
        assert load_config(*overrides).sequence_length is not None
        return [override for override in overrides if override.startswith("algo")]

    yield install_example
    for path in tmp_path.glob("*.py"):
        del sys.modules[path.stem]


def test_every_example_has_a_test():
    assert EXAMPLES.keys() == {*PENALTY_METRICS, "wqmix", "team"}


@pytest.mark.parametrize("module_name", PENALTY_METRICS)
def test_documented_algorithm_learns(module_name, install_example, tmp_path):
    overrides = install_example(module_name)
    overrides += ["total_steps=6000", "eval.interval=6000", "lr=0.01", "devices.count=1"]
    summary = run_training(make_small_config("Roles", *overrides, run_dir=tmp_path / "run"))
    assert summary["win_rate"] == 1
    assert RunFolder(tmp_path / "run").metrics()[-1][PENALTY_METRICS[module_name]] > 0


def test_weighted_qmix_losses_match_reference(install_example):
    config = make_small_config("Noise", *install_example("wqmix"), "td_lambda=0")
    env, algorithm, model = make_algorithm(config)
    stored, episodes = reference.make_random_episodes(env.spec)
    (agent, _), (mixer, _), central_agents, central_mixers = (
        reference.get_weights(model, "main", name)
        for name in ("agent", "mixer", "central_agent", "central_mixer")
    )

    def compute_errors(e):
        q, *central_q = (
            reference.compute_q_values(weights, e.build_inputs())
            for weights in (agent, *central_agents)
        )
        greedy = reference.masked_argmax(q, e.available)

        def compute_central_value(index, action, t):
            inputs = np.append(reference.gather(central_q[index][t], action[t]), e.state[t])
            return reference.apply_mlp(central_mixers[index]["MLP_0"], inputs)[0]

        return [
            e.compute_td_errors(value, lambda t: compute_central_value(1, greedy, t))
            for value in (
                lambda t: reference.apply_qmix(
                    mixer, reference.gather(q[t], e.action[t]), e.state[t]
                ),
                lambda t: compute_central_value(0, e.action, t),
            )
        ]

    errors, central_errors = np.concatenate(list(map(compute_errors, episodes)), axis=1)
    assert errors.min() < 0 < errors.max()
    expected = {
        "td": np.mean(np.where(errors < 0, 1, 0.75) * errors**2),
        "central": np.mean(central_errors**2),
    }
    actual = reference.compute_losses(algorithm.losses, algorithm, env, model, stored).terms
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_weighted_qmix_solves_a_non_monotonic_game_only_with_weights(install_example, tmp_path):
    overrides = [*install_example("wqmix"), f"env={__name__}.MatrixGame", "devices.count=1"]
    overrides += ["epsilon.end=1", "lr=3e-3", "total_steps=4000", "eval.interval=4000"]
    overrides += ["algo.alpha=0.02,1", f"run_dir={tmp_path / 'runs'}"]
    summaries = run_sweep(*get_small_overrides("Noise", *overrides))
    assert [summary["return"] for summary in summaries] == [1, 0]


def test_selector_loss_trains_only_the_documented_selector_and_its_mixer(install_example):
    config = make_small_config("Noise", *install_example("team"))
    env, algorithm, model = make_algorithm(config)
    stored, _ = reference.make_random_episodes(env.spec, algorithm.num_skills, config.algo.interval)

    def compute_loss(main):
        online = model._replace(params=model.params | {"main": main})
        batch = make_episode_batch(config, env, stored)
        return algorithm.losses(online, batch, jax.random.key(0)).terms["selector"]

    gradients = jax.device_get(jax.jit(jax.grad(compute_loss))(model.params["main"]))
    modules = gradients.pop("agent")["params"] | gradients
    assert "kernel_1" in modules["selector"]["MLP_0"]["layer_0"]  # the team's mean
    trained = {name for name in modules if any(map(np.any, jax.tree.leaves(modules[name])))}
    assert trained == {"selector", "selector_mixer"}


@pytest.mark.slow
def test_documented_pytest_command_selects_both_modes():
    arguments = shlex.split(PYTEST_COMMAND.replace("NAME", "rode"))
    command = [sys.executable, "-m", *arguments, "--collect-only", "-q"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert set(re.findall(r"\[(\w+-\w+)\]", result.stdout)) == {"rode-episodes", "rode-sequences"}


@pytest.mark.parametrize("data_type", [Inputs, Batch, Steps])
def test_table_lists_every_field(data_type):
    table = re.search(rf"### `{data_type.__name__}`.*?\n(\|.*?)\n\n", PAGE, re.DOTALL)[1]
    assert re.findall(r"(?m)^\| `(\w+)`", table) == list(inspect.get_annotations(data_type))
