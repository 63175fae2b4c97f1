"""Checks an environment against the protocol: `python -m hsl_jax.envs.check env=pkg.MyEnv`."""

import traceback
from collections.abc import Iterator
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from hsl_jax.config.load import load_config
from hsl_jax.envs.base import Environment, Observation, Outcome
from hsl_jax.envs.random_play import RandomEpisodes, play_randomly
from hsl_jax.envs.spec import EnvSpec
from hsl_jax.errors import UserError
from hsl_jax.registry import get_environment_class
from hsl_jax.runtime.command_line import run_command

EPISODE_COUNT = 3
SIZE_FIELDS = ("num_agents", "num_actions", "obs_size", "state_size", "max_steps")


def check_environment(env: Environment) -> list[str]:
    """One message for each violation of the protocol that `env` shows in random episodes."""
    with closing(env):
        for stage in (_check_spec, _check_shapes, _check_episodes):  # in dependency order
            try:
                problems = list(stage(env))
            except UserError:
                raise
            except Exception as error:
                problems = [f"it raised when compiled or run:\n{_format_error(error)}"]
            if problems:
                return problems
    return []


def _check_spec(env: Environment) -> Iterator[str]:
    spec = getattr(env, "spec", None)
    if not isinstance(spec, EnvSpec):
        yield "the constructor must set `spec` to an EnvSpec."
        return
    for name in SIZE_FIELDS:
        if not isinstance(getattr(spec, name), int) or getattr(spec, name) < 1:
            yield f"spec.{name} must be a positive Python int, not {getattr(spec, name)!r}."
    if not set(spec.basic_actions) <= set(range(spec.num_actions)):
        yield f"spec.basic_actions must be below num_actions={spec.num_actions}."
    if spec.ally_state_size * spec.num_agents > spec.state_size:
        yield "spec.state_size is less than num_agents * ally_state_size."
    if (units := spec.units) is not None:
        if (spec.num_agents - 1 + units.enemies) * units.size > spec.obs_size:
            yield "spec.obs_size is too small for the blocks in spec.units."
        target_count = max(units.enemies, spec.num_agents if units.healers else 0)
        if units.first_target + target_count > spec.num_actions:
            yield "spec.num_actions is too small for the targets in spec.units."
        if not set(units.healers) <= set(range(spec.num_agents)):
            yield f"spec.units.healers must be below num_agents={spec.num_agents}."
    if np.shape(env.state_scale) not in ((), (spec.state_size,)):
        yield f"state_scale must be a scalar or have shape ({spec.state_size},)."


def _check_shapes(env: Environment) -> Iterator[str]:
    spec = env.spec
    # Differs from every size in the spec, so that transposed axes are detected.
    batch_size = next(
        size for size in range(2, 9) if size not in [getattr(spec, n) for n in SIZE_FIELDS]
    )
    keys, active = jax.random.split(jax.random.key(0), batch_size), jnp.ones(batch_size, bool)
    actions = jnp.zeros((batch_size, spec.num_agents), jnp.int32)
    state, frame = jax.eval_shape(env.reset, keys, active)
    next_state, next_frame, outcome = jax.eval_shape(env.step, state, actions, keys, active)

    for name, before, after in (("state", state, next_state), ("frame", frame, next_frame)):
        reset_shapes, step_shapes = _format_shapes(before), _format_shapes(after)
        if reset_shapes != step_shapes:
            yield f"reset returns the {name} {reset_shapes}, but step returns {step_shapes}."
    if any(leaf.shape[:1] != (batch_size,) for leaf in jax.tree.leaves(frame)):
        yield f"every frame array needs the leading axis {batch_size}: {_format_shapes(frame)}."
        return
    agent_shape = (batch_size, spec.num_agents)
    expected_observation = Observation(
        obs=jax.ShapeDtypeStruct((*agent_shape, spec.obs_size), jnp.float32),  # type: ignore[arg-type]
        state=jax.ShapeDtypeStruct((batch_size, spec.state_size), jnp.float32),  # type: ignore[arg-type]
        available=jnp.ones((*agent_shape, spec.num_actions), bool),
        alive=jnp.ones(agent_shape, bool),
    )
    expected_outcome = Outcome(jnp.zeros(batch_size, jnp.float32), active, active, active, active)
    for method, actual, expected in (
        ("observe", jax.eval_shape(env.observe, frame), expected_observation),
        ("step", outcome, expected_outcome),
    ):
        if not isinstance(actual, type(expected)):
            yield f"{method} must return an {type(expected).__name__}, not {type(actual).__name__}."
            continue
        for name, value, expected_value in zip(expected._fields, actual, expected, strict=True):
            actual_shape, expected_shape = _format_shapes(value), _format_shapes(expected_value)
            if actual_shape != expected_shape:
                yield f"`{name}` is {actual_shape}, expected {expected_shape}."


def _check_episodes(env: Environment) -> Iterator[str]:
    @jax.jit
    @jax.vmap  # As the trainer does over seeds.
    def run_seed(keys: jax.Array, active: jax.Array) -> RandomEpisodes:
        play = play_randomly(env, keys, active)
        frames = jax.vmap(env.observe)(play.frames)
        return play._replace(first=env.observe(play.first), frames=frames)

    def run_episodes(keys: jax.Array, active: list[bool]) -> RandomEpisodes:
        result = run_seed(keys[None], jnp.array([active]))
        return jax.tree.map(lambda x: np.asarray(x)[0], result)

    keys = jax.random.split(jax.random.key(0), EPISODE_COUNT)
    reference = run_episodes(keys, [True] * EPISODE_COUNT)
    problems = list(_check_values(env, reference))
    yield from problems
    if problems or not getattr(env, "repeatable", True):
        return
    if not _is_same_episode(reference, 0, run_episodes(keys, [True] * EPISODE_COUNT), 0):
        yield "the same keys and actions gave a different episode: derive all randomness from keys."
    elif not _is_same_episode(
        reference, 0, run_episodes(keys[::-1], [False] * (EPISODE_COUNT - 1) + [True]), -1
    ):
        yield "an episode depends on its batch index or on other episodes' keys or actions."


def _check_values(env: Environment, play: RandomEpisodes) -> Iterator[str]:
    outcome: Outcome = jax.tree.map(lambda x: x[play.played], play.outcomes)
    if outcome.dropped.any():
        yield env.failure or "an episode was dropped after a simulator error."
        return
    observations: Observation = jax.tree.map(
        lambda first, later: np.concatenate([first, later[play.played]]), play.first, play.frames
    )
    for name, values in (
        ("obs", observations.obs),
        ("state", observations.state),
        ("reward", outcome.reward),
    ):
        if not np.isfinite(np.asarray(values)).all():
            yield f"`{name}` is not always finite."
    if not observations.available.any(axis=-1).all():
        yield "an agent had no available action. Dead agents need a no-op."
    if outcome.won.any() and not env.spec.has_wins:
        yield "an episode was won, but spec.has_wins is false."
    before_limit = jax.tree.map(lambda x: x[:-1][play.played[:-1]], play.outcomes)
    if (before_limit.won & ~before_limit.terminated & ~before_limit.timed_out).any():
        yield "`won` was true before the last step of an episode."


def _is_same_episode(one: RandomEpisodes, row: int, other: RandomEpisodes, other_row: int) -> bool:
    def get_episode(play: RandomEpisodes, row: int) -> list[np.ndarray]:
        steps = jax.tree.leaves((play.frames, play.outcomes))
        return [x[row] for x in play.first] + [x[play.played[:, row], row] for x in steps]

    return all(
        a.shape == b.shape and np.allclose(a, b, atol=1e-5)
        for a, b in zip(get_episode(one, row), get_episode(other, other_row), strict=True)
    )


def _format_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _format_error(error: Exception) -> str:
    return "".join(traceback.format_exception(error, limit=-3, chain=False)).rstrip()


def format_usage() -> str:
    return f"{__doc__}\nIt takes the same `config`, `env` and `env.*` keys as training."


def main(arguments: list[str]) -> int:
    settings = load_config(*arguments).env
    problems = check_environment(get_environment_class(settings.name)(settings))
    print(f"{settings.label} {'breaks the protocol:' if problems else 'follows the protocol.'}")
    for problem in problems:
        print(f"- {problem}")
    return int(bool(problems))


if __name__ == "__main__":
    run_command(main, format_usage)
