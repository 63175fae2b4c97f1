"""Observations, the global state and action masks, rebuilt from frames in JaxMARL's layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from hsl_jax.envs.base import Observation
from hsl_jax.envs.smax.actions import FIRST_TARGET, MOVES, get_direction
from hsl_jax.envs.smax.maps import Scenario
from hsl_jax.envs.smax.state import SmaxFrame
from hsl_jax.envs.smax.terrain import MAP_SIZE
from hsl_jax.envs.smax.units import UnitStats, get_unit_stats
from hsl_jax.envs.spec import UnitLayout
from hsl_jax.ops.fusion import make_indices, materialize_for_vectorization

type PerUnit = Float[Array, "B U"]

DEAD_X = 4.0 * MAP_SIZE
"""The x assigned to dead units, beyond every sight and attack range."""
WORD_BITS = 32
IDLE_SECONDS = 16.0
"""The scale of a cooldown in the state, which keeps decreasing while a unit does not attack."""


def get_own_size(scenario: Scenario) -> int:
    """Health, x, y, charge and a one-hot kind."""
    return 4 + scenario.num_kinds


def get_other_size(scenario: Scenario) -> int:
    """Health, dx, dy, the last move's x and y, the last target, charge and a one-hot kind."""
    return 7 + scenario.num_kinds


def get_obs_size(scenario: Scenario) -> int:
    return (scenario.num_units - 1) * get_other_size(scenario) + get_own_size(scenario)


def get_unit_layout(scenario: Scenario) -> UnitLayout:
    healers = np.flatnonzero(get_unit_stats(scenario.kinds[: scenario.num_allies]).heals)
    return UnitLayout(
        scenario.num_enemies, get_other_size(scenario), FIRST_TARGET, tuple(healers.tolist())
    )


def get_state_scale(scenario: Scenario) -> Float[np.ndarray, " S"]:
    """Factors that bring the state's features near [-1, 1]."""
    stats, units = get_unit_stats(scenario.kinds), scenario.num_units
    blocks = np.ones((units, get_own_size(scenario)))
    blocks[:, 1:3] = MAP_SIZE
    blocks[:, 3] = np.where(stats.heals, stats.max_charge, IDLE_SECONDS)
    sizes = np.concatenate([blocks.ravel(), np.ones(units), np.full(units, scenario.num_kinds - 1)])
    return (1 / sizes).astype(np.float32)


def observe(scenario: Scenario, frame: SmaxFrame) -> Observation:
    """Agent i sees [every other ally, every enemy, itself]; the state is [units, sides, kinds].

    The block of a unit that is dead or out of sight is zero, as is all that a dead agent sees.
    """
    n, x, y = scenario.num_allies, frame.x, frame.y
    kinds = scenario.kinds[None] if frame.kinds is None else frame.kinds
    stats = get_unit_stats(kinds)
    alive = frame.health > 0
    is_enemy = np.arange(scenario.num_units)[None] >= n

    def make_blocks(*features: PerUnit, unit_count: int | None = None) -> Float[Array, "B U*F"]:
        """Each unit's `features` and one-hot kind, or zeros if it is dead."""
        column = make_indices(len(features) + scenario.num_kinds)[None, None]
        one_hot = kinds[:, :unit_count, None] + len(features) == np.arange(column.size)[None, None]
        blocks = one_hot.astype(np.float32)
        # Selects vectorise, whereas a concatenation along this short axis does not.
        for index, feature in enumerate(materialize_for_vectorization(jnp.stack(features))):
            blocks = jnp.where(column == index, feature[:, :unit_count, None], blocks)
        blocks = materialize_for_vectorization(jnp.where(alive[:, :unit_count, None], blocks, 0))
        return blocks.reshape(len(x), -1)

    health = frame.health / stats.max_health
    charge = jnp.clip(frame.charge / stats.max_charge, 0, 1)
    max_action = (
        np.where(is_enemy, scenario.num_enemy_actions, scenario.num_actions).astype(np.float32) - 1
    )
    target = jnp.where(frame.action >= FIRST_TARGET, frame.action / max_action, 0)
    others = make_blocks(health, x, y, *get_direction(frame.action), target, charge)
    own = make_blocks(health, x / MAP_SIZE, y / MAP_SIZE, charge, unit_count=n)
    # Fused into the observation, the blocks would be recomputed for every agent.
    others, own = jax.lax.optimization_barrier((others, own))
    views = [_observe_others(scenario, stats, frame, others), own.reshape(len(x), n, -1)]
    obs = jnp.concatenate(views, axis=-1)

    units = make_blocks(health, x, y, frame.charge)
    labels = [jnp.broadcast_to(label, x.shape).astype(jnp.float32) for label in (is_enemy, kinds)]
    state = jnp.concatenate([units, *labels], axis=-1)
    return Observation(obs, state, _get_available(scenario, stats, frame), alive[:, :n])


def _observe_others(
    scenario: Scenario, stats: UnitStats, frame: SmaxFrame, blocks: Float[Array, "B U*F"]
) -> Float[Array, "B N (U-1)*F"]:
    """Each agent's view of the other units' `blocks`, with x and y made relative to the agent.

    All arithmetic runs along the flattened axis, with visibility as a bit mask per agent. This
    vectorises, whereas broadcasting a boolean mask over short blocks does not.
    """
    n, unit_count, width = scenario.num_allies, scenario.num_units, get_other_size(scenario)
    row = blocks[:, None]
    column = make_indices((unit_count - 1) * width)[None, None]
    block_index, feature_index = np.divmod(
        np.arange(column.size, dtype=np.int32)[None, None], width
    )
    # An agent skips its own block by reading one block further on from there.
    before_own = column < width * np.arange(n, dtype=np.int32)[None, :, None]
    features = jnp.where(before_own, row[..., :-width], row[..., width:])

    is_x, is_y = feature_index == 1, feature_index == 2
    origin = jnp.where(is_x, frame.x[:, :n, None], frame.y[:, :n, None])
    relative = (features - origin) * (1 / stats.sight[:, :n, None])
    features = jnp.where(is_x | is_y, relative, features)

    words = _pack_visibility(scenario, stats, frame)
    word = words[0][..., None]
    for index in range(1, len(words)):
        word = jnp.where(column >= index * WORD_BITS * width, words[index][..., None], word)
    bit = (1 << block_index % WORD_BITS).astype(np.uint32)
    return jnp.where(word & bit != 0, features, 0)


def _pack_visibility(
    scenario: Scenario, stats: UnitStats, frame: SmaxFrame
) -> list[UInt32[Array, "B N"]]:
    """Bit k of word w says whether an agent sees the other unit with index WORD_BITS w + k."""
    n, other_count = scenario.num_allies, scenario.num_units - 1
    x, y = _mask_dead_x(frame)[:, None], frame.y[:, None]
    limit = jnp.where(frame.health[:, :n] > 0, stats.sight[:, :n] ** 2, 0)

    def pack_word(start: int) -> UInt32[Array, "B N"]:
        stop = min(start + WORD_BITS, other_count)
        before_own = np.arange(start, stop)[None, None] < np.arange(n)[None, :, None]
        dx, dy = (
            jnp.where(before_own, v[..., start:stop], v[..., start + 1 : stop + 1])
            - own[:, :n, None]
            for v, own in ((x, frame.x), (y, frame.y))
        )
        bits = (1 << np.arange(stop - start)).astype(np.uint32)[None, None]
        return jnp.where(dx * dx + dy * dy < limit[..., None], bits, 0).sum(-1)

    return [pack_word(start) for start in range(0, other_count, WORD_BITS)]


def _get_available(scenario: Scenario, stats: UnitStats, frame: SmaxFrame) -> Bool[Array, "B N A"]:
    """Stop is always available. Living agents may also move, and target units in range."""
    n, slot_count = scenario.num_allies, scenario.num_actions - FIRST_TARGET
    own_x, own_y, alive = frame.x[:, :n], frame.y[:, :n], frame.health[:, :n, None] > 0

    def get_targets_in_range(units: slice) -> Bool[Array, "B N slots"]:
        dx = _mask_dead_x(frame)[:, None, units] - own_x[..., None]
        dy = frame.y[:, None, units] - own_y[..., None]
        mask = alive & (dx * dx + dy * dy < stats.attack_range[:, :n, None] ** 2)
        if scenario.has_healers:
            mask &= scenario.can_target[None, :n, units]
        return jnp.pad(mask, ((0, 0), (0, 0), (0, slot_count - mask.shape[-1])))

    targets = get_targets_in_range(slice(n, None))
    if get_unit_stats(scenario.kinds[:n]).heals.any():
        targets |= get_targets_in_range(slice(n))
    moves = jnp.repeat(alive, len(MOVES), axis=-1)
    if scenario.terrain:
        moves &= scenario.terrain.get_open_moves(own_x, own_y)
    return jnp.concatenate([moves, jnp.ones_like(alive), targets], axis=-1)


def _mask_dead_x(frame: SmaxFrame) -> PerUnit:
    return jnp.where(frame.health > 0, frame.x, DEAD_X)
