"""The checker reports each kind of protocol violation."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from hsl_jax.envs.base import EnvSpec, Observation, Outcome, SingleEnvironment
from hsl_jax.envs.check import check_environment, main
from hsl_jax.envs.spec import UnitLayout
from hsl_jax.settings import EnvSettings
from tests.envs.helpers import TOY

FALSE = np.False_


class Walk(SingleEnvironment):
    spec = EnvSpec(num_agents=2, num_actions=3, obs_size=1, state_size=2, max_steps=4)

    def reset_one(self, key):
        position = jax.random.uniform(key, (2,))
        return position, self.make_observation(position)

    def step_one(self, state, actions, key):
        position = state + actions - 1
        return position, self.make_observation(position), self.make_outcome(position)

    def make_observation(self, position):
        return Observation(position[:, None], position, jnp.ones((2, 3), bool), jnp.ones(2, bool))

    def make_outcome(self, position):
        return Outcome(position.sum(), FALSE, FALSE, FALSE, FALSE)


def override_observation(**fields):
    return {
        "make_observation": lambda self, position: Walk.make_observation(self, position)._replace(
            **fields
        )
    }


def override_outcome(**fields):
    return {
        "make_outcome": lambda self, position: Walk.make_outcome(self, position)._replace(**fields)
    }


def override_reset(get_positions):
    def reset(self, keys, active):
        start = get_positions(keys)
        return start, jax.vmap(self.make_observation)(start)

    return {"reset": reset}


def sample_without_keys(keys):
    zeros = np.zeros((len(keys), 2), np.float32)
    return io_callback(lambda: np.random.default_rng().random(zeros.shape, np.float32), zeros)


VIOLATIONS = {
    "must set `spec`": {"spec": None},
    "spec.max_steps must be a positive": {"spec": replace(Walk.spec, max_steps=0)},
    "basic_actions must be below": {"spec": replace(Walk.spec, basic_actions=(3,))},
    "too small for the blocks": {"spec": replace(Walk.spec, units=UnitLayout(1, 99, 0))},
    "too small for the targets": {"spec": replace(Walk.spec, units=UnitLayout(1, 1, 99))},
    "less than num_agents * ally_state_size": {"spec": replace(Walk.spec, ally_state_size=2)},
    "state_scale must be a scalar or have shape (2,)": {"state_scale": np.ones(3)},
    "`obs` is float32[5, 2, 4], expected float32[5, 2, 1]": override_observation(
        obs=np.zeros((2, 4), np.float32)
    ),
    "`available` is int32": override_observation(available=np.ones((2, 3), np.int32)),
    "`reward` is float32[5, 2]": override_outcome(reward=np.zeros(2, np.float32)),
    "must return an Outcome": {"make_outcome": lambda self, position: position.sum()},
    "reset returns the state int32": override_reset(
        lambda keys: jnp.zeros((len(keys), 2), jnp.int32)
    )
    | {"step_one": lambda self, s, *rest: Walk.step_one(self, s * 1.0, *rest)},
    "TracerBoolConversionError": {"make_outcome": lambda self, position: position[0] > 0 or None},
    "`state` is not always finite": override_observation(state=np.full(2, np.nan, np.float32)),
    "no available action": override_observation(available=np.zeros((2, 3), bool)),
    "has_wins is false": override_outcome(won=np.True_, terminated=np.True_),
    "before the last step": override_outcome(won=np.True_)
    | {"spec": replace(Walk.spec, has_wins=True)},
    "derive all randomness from keys": override_reset(sample_without_keys),
    "depends on its batch index": override_reset(
        lambda keys: jax.random.uniform(keys[0], (len(keys), 2))
    ),
}
Unmasked = type("Unmasked", (Walk,), VIOLATIONS["`available` is int32"])


@pytest.mark.parametrize("message", VIOLATIONS)
def test_violation_is_reported(message):
    broken = type("Broken", (Walk,), VIOLATIONS[message])(EnvSettings(name="broken"))
    assert message in "\n".join(check_environment(broken))


def test_simulator_exception_is_reported(make_env):
    (problem,) = check_environment(
        make_env(TOY, workers=1, fault="raise", fail_always=True, max_failures=1)
    )
    assert "injected exception" in problem


def test_command_accepts_an_import_path(capsys):
    assert main([f"env={__name__}.Walk"]) == 0
    assert capsys.readouterr().out == "Walk follows the protocol.\n"
    assert main([f"env={__name__}.Unmasked"]) == 1
    assert "Unmasked breaks the protocol:\n- `available` is int32" in capsys.readouterr().out
