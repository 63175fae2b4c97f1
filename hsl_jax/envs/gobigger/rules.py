"""One step of a batch of matches, as a function of the commands and of uniform numbers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from hsl_jax.envs.gobigger import movement
from hsl_jax.envs.gobigger.actions import apply_commands, sort_balls
from hsl_jax.envs.gobigger.contacts import resolve_contacts
from hsl_jax.envs.gobigger.eating import resolve_eating
from hsl_jax.envs.gobigger.slots import compact_slots
from hsl_jax.envs.gobigger.spawn import add_food, add_thorns, respawn_players, sample_uniform
from hsl_jax.envs.gobigger.state import MAX_SPORES, TICKS_PER_STEP, Commands, MatchState
from hsl_jax.envs.gobigger.task import NUM_AGENTS, NUM_FOOD, NUM_PLAYERS, STOP
from hsl_jax.ops.bounded_loop import apply_if_any

REFILL_STEPS, REFILL_FOOD, REFILL_THORNS = 10, 30, 2


class StepNoise(NamedTuple):
    """All the uniform numbers that one step may use."""

    bot_stop: Float[Array, "bots B"]
    bot_direction: Float[Array, "2 bots B"]
    respawn_position: Float[Array, "ticks 2 P B"]
    food_position: Float[Array, "2 30 B"]
    thorn_position: Float[Array, "2 2 B"]
    thorn_radius: Float[Array, "2 B"]


def sample_step_noise(keys: Key[Array, " B"]) -> StepNoise:
    bot_count, respawn_counts = NUM_PLAYERS - NUM_AGENTS, [NUM_PLAYERS] * TICKS_PER_STEP
    stop, direction, food, thorn, radius, *respawns = sample_uniform(
        keys, bot_count, bot_count, REFILL_FOOD, REFILL_THORNS, REFILL_THORNS, *respawn_counts
    )
    return StepNoise(stop[0], direction, jnp.stack(respawns), food, thorn, radius[0])


def simulate_step(state: MatchState, commands: Commands, noise: StepNoise) -> MatchState:
    """A player with the STOP command neither moves, decays nor eats in the first tick."""
    is_active = (commands.kind != STOP) | (jnp.arange(TICKS_PER_STEP) > 0)[:, None, None]
    state, _ = jax.lax.scan(
        lambda state, inputs: (simulate_tick(state, *inputs), None),
        apply_commands(state, commands),
        (is_active, noise.respawn_position),
    )
    return finish_step(state, noise)


def simulate_tick(
    state: MatchState, is_active: Bool[Array, "P B"], respawn_position: Float[Array, "2 P B"]
) -> MatchState:
    move = movement.move_passive_balls
    state = state._replace(
        balls=resolve_contacts(movement.move_balls(state.balls, state.direction, is_active)),
        thorns=move(state.thorns, movement.THORN_SPEED, movement.THORN_TICKS),
        spores=move(state.spores, movement.SPORE_SPEED, movement.SPORE_TICKS),
    )
    state = respawn_players(resolve_eating(state, is_active), respawn_position)
    return state._replace(balls=sort_balls(state.balls))


def finish_step(state: MatchState, noise: StepNoise) -> MatchState:
    """Moves empty slots to the end, and adds food and thorns every REFILL_STEPS."""
    steps, thorns = state.steps + 1, state.thorns
    is_due = steps % REFILL_STEPS == 0
    food = compact_slots(state.food, state.food[0] > 0, NUM_FOOD)
    if len(thorns.size):
        thorns = add_thorns(thorns, noise.thorn_position, noise.thorn_radius, is_due)
    return state._replace(
        thorns=thorns,
        spores=compact_slots(state.spores, state.spores.size > 0, MAX_SPORES),
        food=apply_if_any(is_due, lambda food: add_food(food, noise.food_position, is_due), food),
        steps=steps,
    )
