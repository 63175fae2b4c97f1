"""Sums over the edges of B graphs with U nodes each.

On an accelerator they are plain sums over all pairs of nodes, which XLA fuses with producers and
consumers, unlike scatters and variadic reductions.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Shaped

from hsl_jax.ops.fusion import materialize_for_reuse, sum_terms

type PerNode = Float[Array, "U B"]
type NodeTree = PyTree[Shaped[Array | np.ndarray, "U #B"]]

NO_TARGET = -1
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def send_messages(
    compute_messages: Callable[[NodeTree, NodeTree], tuple[NodeTree, NodeTree]],
    senders: NodeTree,
    receivers: NodeTree,
    target: Int[Array, "U B"],
) -> tuple[NodeTree, NodeTree]:
    """Evaluates `compute_messages(senders[i], receivers[target[i]])` for each node i.

    The function is elementwise, and returns float messages for the sender and for the receiver.
    A node whose `target` is NO_TARGET produces zeros.

    Returns each node's message as a sender, and the sum of its messages as a receiver.
    """
    node_count, batch_size = target.shape

    def flatten_index(target: Array) -> Array:
        return jnp.maximum(target, 0) * batch_size + np.arange(batch_size, dtype=np.int32)[None]

    def compute_own_messages(senders: Any, receivers: Any, target: Array) -> Any:
        def gather(values: Array) -> Array:
            values = jnp.broadcast_to(values, target.shape).ravel()
            return values.at[flatten_index(target)].get(**_IN_BOUNDS)

        messages = compute_messages(senders, jax.tree.map(gather, receivers))
        return _mask_tree(target != NO_TARGET, messages)

    def gather_and_scatter(senders: Any, receivers: Any, target: Array) -> Any:
        def scatter(values: Array) -> Array:
            zeros = jnp.zeros(values.size, values.dtype)
            return zeros.at[flatten_index(target)].add(values, **_IN_BOUNDS).reshape(values.shape)

        sent, received = compute_own_messages(senders, receivers, target)
        return sent, jax.tree.map(scatter, received)

    def sum_pairs(senders: Any, receivers: Any, target: Array) -> Any:
        # Pairs are [sender, receiver, B]. Recomputing the messages avoids a dependency on `sent`.
        index = np.arange(node_count, dtype=np.int32)[:, None]
        sent = compute_own_messages(senders, receivers, target)[0]
        received = compute_messages(_expand_tree(senders, 1), _expand_tree(receivers, 0))[1]
        terms, structure = jax.tree.flatten(_mask_tree(target[:, None] == index[None], received))
        return sent, jax.tree.unflatten(structure, sum_terms(*terms))

    return jax.lax.platform_dependent(
        senders, receivers, target, cpu=gather_and_scatter, default=sum_pairs
    )


def add_laplacian(
    weights: Float[Array, "U U B"], x: PerNode, y: PerNode
) -> tuple[PerNode, PerNode]:
    """Returns p_i + sum_j weights[j, i] (p_i - p_j) for the points p = (x, y)."""

    def sum_unrolled_terms(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
        def update(values: Array) -> Array:
            # Unrolled, the sum is one vectorised pass. A reduction would store every term first.
            terms = ((values - values[j, None]) * weights[j] for j in range(len(values)))
            return values + functools.reduce(jnp.add, terms)

        return update(x), update(y)

    def sum_pairs(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
        dx, dy = sum_terms(*((v[None] - v[:, None]) * weights for v in (x, y)))
        # Without the barrier, XLA would duplicate the sums into their consumers.
        dx, dy = materialize_for_reuse((dx, dy))
        return x + dx, y + dy

    return jax.lax.platform_dependent(weights, x, y, cpu=sum_unrolled_terms, default=sum_pairs)


def _expand_tree(tree: NodeTree, axis: int) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), tree)


def _mask_tree(mask: Shaped[Array, "*S"], tree: PyTree[Array]) -> PyTree[Float[Array, "*S"]]:
    return jax.tree.map(lambda leaf: jnp.where(mask, leaf, 0), tree)
