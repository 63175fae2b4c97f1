"""Layers that read an observation as sets of allies and enemies, with weights shared by units."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hsl_jax.envs.spec import UnitLayout
from hsl_jax.networks.layers import Linear, make_uniform_initializer
from hsl_jax.steps import Inputs


class UnitSets(NamedTuple):
    """The layout of the units in an observation, and the width of their embeddings."""

    layout: UnitLayout
    width: int

    def split_observation(
        self, obs: Float[Array, "*B N O"]
    ) -> tuple[Float[Array, "*B N N-1 F"], Float[Array, "*B N M F"], Float[Array, "*B N _"]]:
        """The other allies, the enemies, and the agent's own features."""
        size, ally_count, enemy_count = self.layout.size, obs.shape[-2] - 1, self.layout.enemies
        offsets = [ally_count * size, (ally_count + enemy_count) * size]
        allies, enemies, own = jnp.split(obs, offsets, axis=-1)
        return (
            allies.reshape(*obs.shape[:-1], ally_count, size),
            enemies.reshape(*obs.shape[:-1], enemy_count, size),
            own,
        )

    def get_targets(self, inputs: Inputs) -> Float[Array, "*B N targets F"]:
        """The features of each action's target unit. They are zero for a healer's own slot."""
        allies, enemies, _ = self.split_observation(inputs.obs)
        slot_count = inputs.available.shape[-1] - self.layout.first_target

        def pad_slots(units: Array) -> Array:
            padding = (0, slot_count - units.shape[-2])
            return jnp.pad(units, [*[(0, 0)] * (units.ndim - 2), padding, (0, 0)])

        targets = pad_slots(enemies)
        for healer in self.layout.healers:
            before, after = jnp.split(allies[..., healer, None, :, :], [healer], axis=-2)
            own_slot = jnp.zeros((*before.shape[:-2], 1, self.layout.size))
            heal_targets = pad_slots(jnp.concatenate([before, own_slot, after], axis=-2))
            is_healer = np.arange(allies.shape[-3])[:, None, None] == healer
            targets = jnp.where(is_healer, heal_targets, targets)
        return targets


class PooledUnits(nn.Module):
    """[sum_allies ReLU(W_a x_j), sum_enemies ReLU(W_e x_j), own features].

    With no bias, a unit that is out of sight, and so all zeros, adds nothing.
    """

    units: UnitSets

    @nn.compact
    def __call__(self, obs: Float[Array, "*B N O"]) -> list[Float[Array, "*B N _"]]:
        allies, enemies, own = self.units.split_observation(obs)
        embed = partial(Linear, self.units.width, use_bias=False, is_hidden=True)
        pooled = [
            nn.relu(embed(name=name)(side)).sum(axis=-2)
            for name, side in (("allies", allies), ("enemies", enemies))
        ]
        return [*pooled, own]


class TargetFeatures(nn.Module):
    """f_ij = ReLU(A h_i + B x_j), for each unit j that agent i can target."""

    units: UnitSets

    @nn.compact
    def __call__(
        self, history: Float[Array, "*B N H"], inputs: Inputs
    ) -> Float[Array, "*B N targets U"]:
        embed = partial(Linear, self.units.width, is_hidden=True)
        query = embed(name="query")(history)
        keys = embed(use_bias=False, name="key")(self.units.get_targets(inputs))
        return nn.relu(query[..., None, :] + keys)


class TargetScores(nn.Module):
    """v . f_ij for the action that targets unit j, and 0 for other actions or without `units`."""

    units: UnitSets | None

    @nn.compact
    def __call__(self, history: Float[Array, "*B N H"], inputs: Inputs) -> Float[Array, "*B N A"]:
        if self.units is None:
            return jnp.zeros(inputs.available.shape)
        features = TargetFeatures(self.units, name="features")(history, inputs)
        weights = self.param(
            "weights", make_uniform_initializer(self.units.width), (self.units.width,)
        )
        return pad_to_actions(jnp.sum(features * weights, axis=-1), self.units)


def pad_to_actions(scores: Float[Array, "*B targets"], units: UnitSets) -> Float[Array, "*B A"]:
    """Scores of targets as scores of actions, with 0 for the actions that have no target."""
    return jnp.pad(scores, [*[(0, 0)] * (scores.ndim - 1), (units.layout.first_target, 0)])
