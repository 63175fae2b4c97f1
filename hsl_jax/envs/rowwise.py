"""An environment's state with one row for each episode, so that episodes can reset separately."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key, PyTree

from hsl_jax.envs.base import Environment, EnvState, Frame, Outcome

type Rows = list[Array | None]
"""The leaves of an `EnvState`, as arrays that lead with B and that a checkpoint can hold."""


class RowwiseEnvironment:
    """`reset` and `step` on `Rows`, for a state of any layout.

    If each leaf has a batch axis, it is moved to the front. Otherwise, as with a counter that the
    batch shares, every episode gets a batch of its own under `vmap`.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        (state, frame), (state_of_two, _) = (
            jax.eval_shape(self._reset, _get_keys(n)) for n in (1, 2)
        )
        self.frame_shapes: Frame = frame
        """For a batch of one."""
        if any(leaf.weak_type for leaf in jax.tree.leaves(state)):
            # A Python scalar in the first state takes the dtype that stepping gives it.
            actions = jnp.zeros((1, env.spec.num_agents), jnp.int32)
            state = jax.eval_shape(env.step, state, actions, _get_keys(1), jnp.ones(1, bool))[0]
        self._shapes, self._structure = jax.tree.flatten(state)
        axes = jax.tree.map(_find_batch_axis, self._shapes, jax.tree.leaves(state_of_two))
        self._is_vmapped = None in axes
        self._axes = [None] * len(axes) if self._is_vmapped else axes

    def reset(self, keys: Key[Array, " B"]) -> tuple[Rows, Frame]:
        def reset(keys: Array) -> tuple[Rows, Frame]:
            state, frame = self._reset(keys)
            return self._to_rows(state), frame

        return self._call(reset, keys)

    def step(
        self,
        rows: Rows,
        actions: Int[Array, "B N"],
        keys: Key[Array, " B"],
        active: Bool[Array, " B"],
    ) -> tuple[Rows, Frame, Outcome]:
        def step(rows: Rows, actions: Array, *others: Array) -> tuple[Rows, Frame, Outcome]:
            state = self._from_rows(rows, len(actions))
            state, frame, outcome = self._env.step(state, actions, *others)
            return self._to_rows(state), frame, outcome

        return self._call(step, rows, actions, keys, active)

    def _reset(self, keys: Key[Array, " B"]) -> tuple[EnvState, Frame]:
        return self._env.reset(keys, jnp.ones(len(keys), bool))

    def _call(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        def call_on_one(*row: PyTree) -> PyTree:
            results = function(*jax.tree.map(lambda x: x[None], row))
            return jax.tree.map(lambda x: x[0], results)

        with jax.default_matmul_precision("highest"):
            return (jax.vmap(call_on_one) if self._is_vmapped else function)(*arguments)

    def _to_rows(self, state: EnvState) -> Rows:
        def convert_leaf(
            shape: jax.ShapeDtypeStruct, axis: int | None, leaf: Array
        ) -> Array | None:
            if not shape.size:  # Orbax cannot store an empty array
                return None
            leaf = jax.random.key_data(leaf) if _is_key(shape) else jnp.asarray(leaf, shape.dtype)
            return leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0)

        return jax.tree.map(convert_leaf, self._shapes, self._axes, jax.tree.leaves(state))

    def _from_rows(self, rows: Rows, row_count: int) -> EnvState:
        def convert_leaf(
            shape: jax.ShapeDtypeStruct, axis: int | None, leaf: Array | None
        ) -> Array:
            if leaf is None:
                sizes = [row_count if i == axis else size for i, size in enumerate(shape.shape)]
                return jnp.zeros(sizes, shape.dtype)
            leaf = leaf[0] if axis is None else jnp.moveaxis(leaf, 0, axis)
            return jax.random.wrap_key_data(leaf, dtype=shape.dtype) if _is_key(shape) else leaf

        return jax.tree.unflatten(
            self._structure, jax.tree.map(convert_leaf, self._shapes, self._axes, rows)
        )


def _find_batch_axis(one: jax.ShapeDtypeStruct, two: jax.ShapeDtypeStruct) -> int | None:
    """The only axis that differs between batches of one and two, if its sizes are 1 and 2."""
    sizes = list(zip(one.shape, two.shape, strict=True))
    return sizes.index((1, 2)) if [(a, b) for a, b in sizes if a != b] == [(1, 2)] else None


def _get_keys(count: int) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.split(jax.random.key(0), count))


def _is_key(shape: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(shape.dtype, jax.dtypes.prng_key)
