"""Loops whose later iterations change nothing, so that the hardware can choose the trip count.

A CPU skips those iterations. An accelerator runs them all, because it would synchronise with the
host to read a traced trip count.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from hsl_jax.ops.control_flow import max_over_seeds


def iterate_bounded[Carry](
    function: Callable[[Int[Array, ""], Carry], Carry],
    counts: Int[Array, "..."],
    limit: int,
    carry: Carry,
    unroll: bool = False,
) -> Carry:
    """Applies `function(index, carry)` at least `counts.max()` and at most `limit` times.

    `unroll` lets an accelerator fuse the iterations.
    """
    function = jax.jit(function, inline=True)  # traced once for both platforms
    return jax.lax.platform_dependent(
        carry,
        cpu=lambda carry: jax.lax.fori_loop(0, max_over_seeds(counts.max()), function, carry),
        default=lambda carry: jax.lax.fori_loop(0, limit, function, carry, unroll=unroll),
    )


def apply_if_any[Carry](
    condition: Bool[Array, "..."], function: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`function(carry)`, which must equal `carry` if `condition` is false everywhere."""
    function = jax.jit(function, inline=True)
    return jax.lax.platform_dependent(
        carry,
        cpu=lambda carry: jax.lax.cond(
            max_over_seeds(jnp.any(condition)), function, lambda carry: carry, carry
        ),
        default=function,
    )
