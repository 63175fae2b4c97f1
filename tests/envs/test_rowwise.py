"""Episodes reset separately, whatever the layout of the environment's state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hsl_jax.envs.base import Environment, EnvSpec
from hsl_jax.envs.rowwise import RowwiseEnvironment
from hsl_jax.ops.control_flow import tree_where

# Each layout: how a count for B episodes is stored, and how it is read back.
LAYOUTS = {
    "leading": (lambda c: c, lambda s, size: s),
    "trailing": (lambda c: jnp.stack([c, c]), lambda s, size: s[0]),
    "flattened": (lambda c: jnp.repeat(c, 3), lambda s, size: s[::3]),
    "shared by the batch": (lambda c: c[0], lambda s, size: jnp.full(size, s)),
}


class Counter(Environment):
    """The frame counts half steps. The state also has a key, an empty leaf and a weak type."""

    spec = EnvSpec(1, 1, obs_size=1, state_size=1, max_steps=9)

    def reset(self, keys, active):
        write, _ = LAYOUTS[self.settings]
        count = jax.vmap(lambda _: 0)(keys)
        return (write(count), keys, jnp.zeros((0, len(keys)))), jnp.zeros(len(keys))

    def step(self, state, actions, keys, active):
        write, read = LAYOUTS[self.settings]
        assert state[1].dtype == keys.dtype and state[2].shape == (0, len(keys))
        count = read(state[0], len(keys)) + jnp.float32(0.5)
        return (write(count), *state[1:]), count, None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resetting_one_row_preserves_the_others(layout):
    env, keys = RowwiseEnvironment(Counter(layout)), jax.random.split(jax.random.key(0), 3)
    arguments = (jnp.zeros((3, 1), jnp.int32), keys, jnp.ones(3, bool))
    initial_rows, _ = env.reset(keys)
    rows = tree_where(
        jnp.array([False, True, False]), initial_rows, env.step(initial_rows, *arguments)[0]
    )
    rows, frame, _ = env.step(rows, *arguments)
    assert frame.tolist() == [1, 0.5, 1]
    assert all(np.asarray(leaf).size and len(leaf) == 3 for leaf in jax.tree.leaves(rows))
