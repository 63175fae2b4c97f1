"""Constructs a JaxMARL environment from `env.task` and `env.options`."""

import functools
import inspect
import io
import sys
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from hsl_jax.envs.jaxmarl_game import JaxMarlGame
from hsl_jax.envs.validation import convert_errors, resolve_factory, validate_discrete_actions
from hsl_jax.errors import UserError, format_unknown_name_error


def make_game(task: str, options: Mapping[str, Any], version: int) -> JaxMarlGame:
    # The import prints, and resets both streams to the originals, which breaks notebooks.
    stdout, stderr = io.StringIO(), sys.stderr
    with mock.patch.multiple(
        sys, stdout=stdout, __stdout__=stdout, stderr=stderr, __stderr__=stderr
    ):
        import jaxmarl

    if "." in task:
        factory = resolve_factory(task, "JaxMARL")
    elif task in jaxmarl.registered_envs:
        factory = functools.partial(jaxmarl.make, task)
    else:
        raise UserError(
            format_unknown_name_error("JaxMARL environment", task, jaxmarl.registered_envs)
        )

    def construct_game(options: Mapping[str, Any]) -> JaxMarlGame:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            env = factory(**options)
        validate_discrete_actions(task, map(env.action_space, env.agents))
        if version > 1:
            _validate_options(task, env, options)
        return JaxMarlGame(env, version)  # traces `reset` and `step`

    with convert_errors(f"cannot make the JaxMARL environment '{task}'"):
        options = _resolve_named_options(task, dict(options))
        # A config holds only lists. Some constructors require lists, and others require arrays.
        arrays = {key: _to_array(value) for key, value in options.items() if _is_numeric(value)}
        try:
            game = construct_game(options)
        except Exception as error:
            if isinstance(error, UserError) or not arrays:
                raise
            game = construct_game(options | arrays)
    return game


def _validate_options(task: str, game: Any, options: Mapping[str, Any]) -> None:
    """Rejects options that JaxMARL misreads, and opponents that random rewards do not reveal."""
    if hasattr(game, "unit_type_names"):  # SMAX
        if len(game.agents) > game.num_allies:
            raise UserError(
                f"'{task}' is not cooperative: its agents control both armies. "
                "Use HeuristicEnemySMAX."
            )
        type_count = len(game.unit_type_names)
        for key, value in options.items():
            # JAX would clamp an out-of-range index without an error.
            if key.startswith("unit_type_") and len(value) != type_count:
                raise UserError(f"env.options.{key} needs {type_count} values, not {len(value)}.")
    # In STORM, every interaction rewards both agents, so their rewards are not anticorrelated.
    parameter = inspect.signature(type(game)).parameters.get("payoff_matrix")
    payoffs = np.asarray(options.get("payoff_matrix", parameter.default) if parameter else ())
    if payoffs.ndim == 3 and (payoffs != payoffs[0]).any():
        raise UserError(
            f"'{task}' is not cooperative: env.options.payoff_matrix differs between the agents."
        )


def _resolve_named_options(task: str, options: dict[str, Any]) -> dict[str, Any]:
    """Replaces SMAX's `scenario` and Overcooked's `layout` with the objects that they denote."""
    from jaxmarl.environments.overcooked import overcooked_layouts
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

    if task.endswith("SMAX") and isinstance(options.get("scenario"), Mapping):
        return options | {"scenario": _make_scenario(**options["scenario"])}
    for suffix, key, choices in (
        ("smax", "scenario", MAP_NAME_TO_SCENARIO),
        ("overcooked", "layout", overcooked_layouts),
    ):
        if task.lower().endswith(suffix) and options.get(key) is not None:
            if str(options[key]) not in choices:
                raise UserError(format_unknown_name_error(key, options[key], choices))
            options[key] = choices[options[key]]
    return options


def _make_scenario(**fields: Any) -> Any:
    from jaxmarl.environments.smax.smax_env import Scenario

    defaults = {"smacv2_position_generation": False, "smacv2_unit_type_generation": False}
    fields = defaults | fields
    scenario: Any = Scenario(**fields)
    unit_count = scenario.num_allies + scenario.num_enemies
    if len(scenario.unit_types) != unit_count or not set(scenario.unit_types) <= set(range(6)):
        raise UserError(
            f"env.options.scenario.unit_types needs {unit_count} integers from 0 to 5, "
            "one for each ally and enemy."
        )
    return scenario.replace(unit_types=jnp.array(scenario.unit_types, jnp.uint8))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, list) and all(type(x) in (int, float) for x in jax.tree.leaves(value))


def _to_array(value: list[Any]) -> jax.Array:
    return jnp.array(value, jnp.float32)
