"""Loops and branches that vmap over seeds does not turn into selects.

Under `vmap`, a loop or branch whose predicate differs between seeds runs everything and selects
between whole carries. These helpers give all seeds one predicate instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree, Shaped


@jax.custom_batching.custom_vmap
def max_over_seeds(value: Shaped[Array, ""]) -> Shaped[Array, ""]:
    """`value` itself for one seed; under `vmap`, its maximum over the seeds."""
    return value


@max_over_seeds.def_vmap
def _reduce_seeds(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return max_over_seeds(values.max(axis=0) if batched[0] else values), False


def tree_where[Tree](condition: Bool[Array, "*B"], on_true: Tree, on_false: Tree) -> Tree:
    """`where` over two pytrees whose leaves lead with the condition's axes."""

    def select_leaf(a: Array, b: Array) -> Array:
        if a is b:  # so that loops and branches see that the leaf is unchanged
            return a
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(select_leaf, on_true, on_false)


def mask_leaves[Tree](condition: Bool[Array, "*B"], tree: Tree) -> Tree:
    """`tree` where `condition` holds, and zero elsewhere."""
    return tree_where(condition, tree, jax.tree.map(jnp.zeros_like, tree))


def merge_leading_axes[Tree](tree: Tree) -> Tree:
    """Leaves of shape [A, B, ...] as [A * B, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def cond_over_seeds[Carry](
    condition: Bool[Array, ""], function: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`function(carry)` if `condition`, else `carry`. It is skipped while no seed needs it."""
    return jax.lax.cond(
        max_over_seeds(condition),
        lambda: tree_where(condition, function(carry), carry),
        lambda: carry,
    )


def repeat_over_seeds[Carry](
    count: Int[Array, ""], function: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Applies `function` to `carry` `count` times."""
    return jax.lax.fori_loop(
        0,
        max_over_seeds(count),
        lambda index, carry: tree_where(index < count, function(carry), carry),
        carry,
    )


def scan_dynamic_length[Carry](
    body: Callable[[PyTree, Carry, PyTree], tuple[Carry, PyTree]],
    weights: PyTree,
    carry: Carry,
    blocks: PyTree,
    count: Int[Array, ""],
) -> PyTree:
    """Scan `body(weights, carry, block)` over the first `count` blocks. Later outputs are zero.

    JAX cannot differentiate a loop of traced length, so the backward pass is written here: it
    keeps only each block's carry, and recomputes one block at a time while that is in cache.
    Gradients reach `weights` and the blocks' float leaves. Carries and outputs are floats.
    """
    body = jax.jit(body, inline=True)  # traced once for its three uses
    count = max_over_seeds(count)
    limit = len(jax.tree.leaves(blocks)[0])

    def allocate(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((limit, *x.shape), x.dtype), tree)

    def run_forward(weights: PyTree, blocks: PyTree) -> tuple[PyTree, Any]:
        def step(index: Array, loop: Any) -> Any:
            before, carries, outputs = loop
            after, output = body(weights, before, get_slice(blocks, index))
            return after, set_slice(carries, index, before), set_slice(outputs, index, output)

        output = jax.eval_shape(body, weights, carry, get_slice(blocks, 0))[1]
        _, carries, outputs = jax.lax.fori_loop(
            0, count, step, (carry, allocate(carry), allocate(output))
        )
        return outputs, (weights, blocks, carries)

    def run_backward(saved: Any, d_outputs: PyTree) -> tuple[PyTree, PyTree]:
        weights, blocks, carries = saved

        def step(iteration: Array, loop: Any) -> Any:
            d_weights, d_carry, d_blocks = loop
            index = count - 1 - iteration
            _, vjp = jax.vjp(body, weights, get_slice(carries, index), get_slice(blocks, index))
            d_block_weights, d_carry, d_block = vjp((d_carry, get_slice(d_outputs, index)))
            d_weights = jax.tree.map(jnp.add, d_weights, d_block_weights)
            return d_weights, d_carry, set_slice(d_blocks, index, _filter_floats(d_block))

        zeros = jax.tree.map(jnp.zeros_like, (weights, carry, _filter_floats(blocks)))
        d_weights, _, d_blocks = jax.lax.fori_loop(0, count, step, zeros)
        return d_weights, d_blocks

    scan = jax.custom_vjp(lambda weights, blocks: run_forward(weights, blocks)[0])
    scan.defvjp(run_forward, run_backward)
    return scan(weights, blocks)


def get_slice(tree: PyTree, index: Array | int) -> PyTree:
    """Every leaf at `index` of its first axis."""
    read = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda x: read(x, index), tree)


def set_slice(tree: PyTree, index: Array, values: PyTree) -> PyTree:
    """`tree` with every leaf replaced at `index` of its first axis. All seeds share `index`."""
    return jax.tree.map(lambda x, value: _update_along_axis(x, value, index, 0), tree, values)


def _update_along_axis(x: Array, value: Array, index: Array, axis: int) -> Array:
    """JAX's own batching rule makes a scatter, whose bounds check costs three more kernels."""
    update = jax.custom_batching.custom_vmap(
        partial(jax.lax.dynamic_update_index_in_dim, axis=axis, allow_negative_indices=False)
    )

    @update.def_vmap
    def update_seeds(size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        x, value = (
            array if is_batched else jnp.broadcast_to(array, (size, *array.shape))
            for array, is_batched in zip(operands[:2], batched, strict=False)
        )
        return _update_along_axis(x, value, operands[2], axis + 1), True

    return update(x, value, index)


def _filter_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)
