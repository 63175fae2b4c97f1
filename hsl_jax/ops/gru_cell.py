"""The GRU's elementwise equations and their derivatives, shared by every implementation.

r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)      z likewise
n = tanh(W_in x + b_in + r (W_hn h + b_hn))     h' = (1 - z) n + z h
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class GruWeights(NamedTuple):
    """Each kernel's columns are those of r, z and n."""

    input_kernel: Float[Array, "H 3*H"]
    hidden_kernel: Float[Array, "H 3*H"]
    bias: Float[Array, "4 H"]
    """One row for each field of `Gates`."""


class Gates(NamedTuple):
    """The four affine functions of x and h that a step depends on, or their gradients."""

    reset: Float[Array, "M H"]
    update: Float[Array, "M H"]
    input_candidate: Float[Array, "M H"]
    """W_in x + b_in."""
    hidden_candidate: Float[Array, "M H"]
    """W_hn h + b_hn."""


INPUT_GATES, HIDDEN_GATES = (0, 1, 2), (0, 1, 3)
"""The field of `Gates` that each block of a kernel's columns contributes to."""


def compute_hidden(gates: Gates, previous: Float[Array, "M H"]) -> Float[Array, "M H"]:
    """h' from the gates and h."""
    _, update, candidate = _activate_gates(gates)
    return candidate + update * (previous - candidate)


def compute_gradients(
    gates: Gates, previous: Float[Array, "M H"], d_hidden: Float[Array, "M H"]
) -> tuple[Gates, Float[Array, "M H"]]:
    """The vector-Jacobian product of `compute_hidden`."""
    reset, update, candidate = _activate_gates(gates)
    d_previous = d_hidden * update
    d_candidate = (d_hidden - d_previous) * (1 - candidate * candidate)
    d_hidden_candidate = d_candidate * reset
    d_reset = d_hidden_candidate * gates.hidden_candidate * (1 - reset)
    d_update = d_previous * (previous - candidate) * (1 - update)
    return Gates(d_reset, d_update, d_candidate, d_hidden_candidate), d_previous


def _activate_gates(gates: Gates) -> tuple[Array, Array, Array]:
    # tanh is a short polynomial or one instruction; the logistic needs exp and a division.
    reset, update = (0.5 * jnp.tanh(0.5 * x) + 0.5 for x in (gates.reset, gates.update))
    return reset, update, jnp.tanh(gates.input_candidate + reset * gates.hidden_candidate)
