"""Each group of weights as one vector, so that an optimiser step is a few large kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from hsl_jax.algorithms.base import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatGroup:
    vector: Float[Array, " size"]
    unravel: Callable[[Array], PyTree] = field(metadata={"static": True})


def flatten_model(model: Model) -> Model:
    """`model` with a `FlatGroup` for each group of its online and target weights."""
    return _map_groups(lambda group: FlatGroup(*ravel_pytree(group)), model)


def unflatten_model(model: Model) -> Model:
    """The inverse of `flatten_model`, which gives what algorithms read."""
    return _map_groups(lambda group: group.unravel(group.vector), model)


def _map_groups(function: Callable[[PyTree], PyTree], model: Model) -> Model:
    params, target = (
        {name: function(group) for name, group in weights.items()}
        for weights in (model.params, model.target)
    )
    return Model(params, target, model.extras)
