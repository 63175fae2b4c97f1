"""The initial phase in which a forward model learns embeddings of the skills or actions."""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key, PyTree
from pydantic import NonNegativeFloat

from hsl_jax.algorithms.base import Algorithm, Losses, Model, Objective
from hsl_jax.data.batch import Batch
from hsl_jax.networks.forward_model import ForwardModel
from hsl_jax.settings import AlgoSettings
from hsl_jax.steps import Decision, Steps


class EncoderSettings(AlgoSettings):
    encoder_steps: NonNegativeFloat = 50_000
    """Environment steps after which the encoder is frozen."""
    encoder_lr_scale: NonNegativeFloat = 1.0
    """The auto-encoder's learning rate, as a multiple of `lr`."""
    reward_decoder_scale: NonNegativeFloat = 10.0
    """Weight of the auto-encoder's reward loss."""


def make_encoder_objective(
    algorithm: Algorithm,
    settings: EncoderSettings,
    losses: Callable[[Model, Batch, Key[Array, ""]], Losses],
) -> Objective:
    """Trains the group `encoder` until `encoder_steps`."""
    return Objective(
        losses,
        {"encoder": algorithm.optimizer(settings.encoder_lr_scale)},
        active=lambda progress: progress.env_steps <= settings.encoder_steps,
    )


def compute_prediction_errors(
    batch: Batch,
    model: ForwardModel,
    params: PyTree,
    get_choice: Callable[[Decision], Int[Array, "B N"] | None],
    squared_norm: bool = True,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Means, over real steps and agents, of ||o' - predicted o'||^2 and (r - predicted r)^2."""

    def compute_errors(params: PyTree, steps: Steps, _: None) -> tuple[Array, Array]:
        predicted = model.apply(params, steps.inputs.obs, get_choice(steps.decision))
        next_obs, reward = cast(tuple[Array, Array], predicted)
        obs_error = jnp.sum((next_obs - steps.next_obs) ** 2, axis=-1)
        if not squared_norm:
            obs_error = jnp.sqrt(obs_error + 1e-12)
        return obs_error.mean(axis=-1), jnp.mean((reward - steps.reward[:, None]) ** 2, axis=-1)

    obs_error, reward_error = batch.map(compute_errors, params, batch.valid)
    return batch.mean(obs_error), batch.mean(reward_error)
