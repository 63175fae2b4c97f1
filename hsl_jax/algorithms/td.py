"""Double Q-learning through a mixer, for a level that decides at every step or every k steps."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int, PyTree

from hsl_jax.algorithms.base import Algorithm, Model
from hsl_jax.algorithms.choice import masked_argmax, select_by_index
from hsl_jax.data.batch import Batch, RecurrentFunction, resolve_memory
from hsl_jax.errors import UserError
from hsl_jax.ops.linear_recurrence import solve_recurrence
from hsl_jax.steps import Steps

type SummaryFunction = Callable[[Steps, PyTree, PyTree], PyTree]
"""Maps (steps, online outputs, target outputs) to the per-step values that a loss reads."""
type WeightFunction = Callable[[Float[Array, "T B V"], Float[Array, "T B V"]], Array | None]
"""Maps (the mixer's V values, their targets) to each squared error's weight, or to None for 1."""


class Utilities(NamedTuple):
    """The inputs of the online (`taken`) and target (`best`) mixers: Q per agent, or a pytree."""

    taken: PyTree
    best: PyTree


class TDResult(NamedTuple):
    loss: Float[Array, ""]
    mean_value: Float[Array, ""]
    episode_errors: Float[Array, " episodes"]
    """Each trajectory's unweighted squared error, averaged over its steps."""
    penalties: dict[str, Float[Array, ""]]
    """The mean of each per-step loss that the mixer sowed in its `penalties` collection."""
    returns: Float[Array, "T B V"]
    """The targets G of the mixer's V values, without a gradient."""


class QLearner(Algorithm):
    """The base of the algorithms whose losses call `td_loss`."""

    def compute_td_weights(
        self,
        model: Model,
        batch: Batch,
        values: Float[Array, "T B V"],
        returns: Float[Array, "T B V"],
    ) -> Float[Array, "T B"] | Float[Array, "T B V"] | None:
        """The weight of each (`values` - `returns`)^2 in the TD loss, or None for 1."""
        return None


def double_q(
    q: Float[Array, "*B A"],
    target_q: Float[Array, "*B A"],
    choice: Int[Array, "*B"],
    allowed: Bool[Array, "*B A"] | bool = True,
) -> Utilities:
    """Q(choice), and Q_target(argmax Q)."""
    return Utilities(
        select_by_index(q, choice), select_by_index(target_q, masked_argmax(q, allowed))
    )


def compute_skill_utilities(
    steps: Steps,
    q: Float[Array, "*B N K"],
    target_q: Float[Array, "*B N K"],
    interval: int,
    allowed: Bool[Array, " K"] | bool = True,
) -> Utilities:
    """`double_q` for an upper level, which cannot change skills between two decisions."""
    skill = steps.decision.skill
    assert skill is not None
    best = jnp.where(steps.holds_skill(interval)[..., None], skill, masked_argmax(q, allowed))
    return Utilities(select_by_index(q, skill), select_by_index(target_q, best))


def add_target_network(
    forward: RecurrentFunction, target: PyTree, summarise: SummaryFunction
) -> RecurrentFunction:
    """Wraps `forward` to run with the online and the `target` weights, on a pair of memories."""

    def step(params: PyTree, memories: PyTree, steps: Steps) -> tuple[PyTree, PyTree]:
        online_memory, online = forward(params, memories[0], steps)
        target_memory, target_output = stop_gradient(
            forward(target, stop_gradient(memories[1]), steps)
        )
        return (online_memory, target_memory), summarise(steps, online, target_output)

    return step


def unroll_with_target(
    batch: Batch,
    forward: RecurrentFunction,
    params: PyTree,
    target: PyTree,
    memory: PyTree,
    summarise: SummaryFunction,
) -> PyTree:
    """`batch.unroll` of `forward` with both sets of weights. Returns the summaries."""
    step = add_target_network(forward, target, summarise)
    return batch.unroll(step, params, (resolve_memory(memory, batch),) * 2)


def compute_lambda_returns(
    reward: Float[Array, "T ..."],
    discount: Float[Array, "T ..."],
    trace: Float[Array, "T ..."],
    next_value: Float[Array, "T ..."],
) -> Float[Array, "T ..."]:
    """G_t = r_t + discount_t ((1 - trace_t) V_{t+1} + trace_t G_{t+1}), with G_T = 0."""
    offset = reward + discount * (1 - trace) * next_value
    return solve_recurrence(*jnp.broadcast_arrays(discount * trace, offset))


def td_loss(
    batch: Batch,
    mixer: nn.Module,
    params: PyTree,
    target: PyTree,
    utilities: Utilities,
    reward: Float[Array, "T B"] | Float[Array, "T B N"],
    gamma: Float[Array, ""] | float,
    td_lambda: Float[Array, ""] | float,
    interval: int = 1,
    discount_within: bool = True,
    compute_weights: WeightFunction = lambda values, returns: None,
    returns: Float[Array, "T B V"] | None = None,
) -> TDResult:
    """The mean of w (Q_tot - G)^2 over the steps on which the level decides. With k = `interval`:

    G_t = sum_{j<k} gamma^j r_{t+j} + gamma^k ((1 - lambda) V_{t+k} + lambda G_{t+k}),

    where V is the target mixer's value of `utilities.best`. Without `discount_within`, the sum is
    undiscounted and gamma^k becomes gamma. `returns`, such as another critic's, replaces G.
    The weights are w = `compute_weights(Q_tot, G)`, and no gradient passes through them.
    """
    is_decision = batch.find_decisions(interval)

    def apply_mixers(params: PyTree, steps: Steps, inputs: Utilities) -> PyTree:
        # `init` also returns what the mixer sowed. Checkpoints hold it, but it is never read.
        variables = {name: params[name] for name in params if name != "penalties"}
        value, sown = mixer.apply(variables, inputs.taken, steps.state, mutable="penalties")
        best = mixer.apply(target, stop_gradient(inputs.best), steps.state)
        return value, stop_gradient(best), _sum_penalties(sown, len(steps.state))

    value, best, sown = batch.map(
        apply_mixers, params, is_decision | batch.cut, utilities, interval
    )

    def shift_left(x: Array) -> Array:
        return jnp.roll(x, -1, axis=0)

    next_is_decision, next_cut = shift_left(is_decision), shift_left(batch.cut)
    # A time-out always ends an interval; a sequence's last position need not.
    ends_interval = shift_left((batch.time % interval == 0) | (batch.cut & ~batch.boundary))
    discount = jnp.where(ends_interval | discount_within, gamma, 1.0)
    if returns is None:
        returns = compute_lambda_returns(
            reward=jnp.where(batch.valid[..., None], jnp.atleast_3d(reward), 0),
            discount=jnp.where(batch.valid & ~batch.terminal, discount, 0)[..., None],
            trace=jnp.where(next_cut, 0, jnp.where(next_is_decision, td_lambda, 1))[..., None],
            next_value=shift_left(best),
        )
    else:
        returns = _add_value_axis("returns", returns, value.shape)
    returns = stop_gradient(returns)
    squared_errors = (value - returns) ** 2
    loss = squared_error = jnp.mean(squared_errors, axis=-1)
    if (weights := compute_weights(stop_gradient(value), returns)) is not None:
        # A non-finite weight on padding would otherwise reach the gradient.
        weights = jnp.where(
            is_decision[..., None], _add_value_axis("TD weights", weights, value.shape), 0
        )
        loss = jnp.mean(stop_gradient(weights) * squared_errors, axis=-1)
    return TDResult(
        batch.mean(loss, is_decision),
        batch.mean(value.mean(axis=-1), is_decision),
        batch.episode_means(jnp.where(is_decision, squared_error, 0)),
        {name: batch.mean(penalty, is_decision) for name, penalty in sown.items()},
        returns,
    )


def _add_value_axis(name: str, array: Array, shape: tuple[int, ...]) -> Float[Array, "T B #V"]:
    """`array` with three axes. Rejects a shape that could broadcast along the wrong axis."""
    if jnp.shape(array) not in (shape, shape[:2], (*shape[:2], 1)):
        raise UserError(f"{name}: expected shape {shape[:2]} or {shape}, found {jnp.shape(array)}.")
    return jnp.atleast_3d(array)


def _sum_penalties(sown: PyTree, step_count: int) -> dict[str, Float[Array, " steps"]]:
    """Sums the values that a mixer and its submodules sowed under each name."""
    penalties: dict[str, Array] = {}
    for (*_, name), values in flatten_dict(sown).items():
        for value in jax.tree.leaves(values):
            if jnp.shape(value) != (step_count,):
                raise UserError(
                    f"mixer penalty '{name}': expected one value per step, shape ({step_count},), "
                    f"found {jnp.shape(value)}."
                )
            penalties[name] = penalties[name] + value if name in penalties else value
    return penalties
