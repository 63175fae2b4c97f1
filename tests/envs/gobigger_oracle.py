"""Runs the real GoBigger on given uniform numbers, and converts its states to the JAX engine's."""

import copy
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np

from hsl_jax.envs.gobigger import task
from hsl_jax.envs.gobigger.rules import StepNoise
from hsl_jax.envs.gobigger.state import MAX_SPORES, Balls, MatchState, PassiveBalls
from hsl_jax.envs.host.simulators.gobigger import BOTS, GoBiggerSimulator
from tests.envs.helpers import make_settings

NOISE_SHAPES = StepNoise((3,), (2, 3), (2, 2, 6), (2, 30), (2, 2), (2,))


class Transition(NamedTuple):
    state: MatchState
    actions: np.ndarray
    noise: StepNoise
    next_state: MatchState
    reward: np.ndarray
    won: np.ndarray
    obs: np.ndarray
    global_state: np.ndarray


class Oracle(GoBiggerSimulator):
    """The bridge's simulator, whose random draws come from a `StepNoise`."""

    def __init__(self, seed, **settings):
        super().__init__(make_settings("gobigger", **settings))
        self.reset(seed)
        self.rng = np.random.default_rng(seed)
        self.players = self.server.player_manager.get_players()
        for player in self.players:
            player.respawn = self._wrap_respawn(player)
        self.server.step_state_tick = self._wrap_tick(self.server.step_state_tick)

    def step_with_noise(self, actions):
        """`step` on new uniform numbers, which it leaves in `self.noise`."""
        from pygame.math import Vector2

        def feed_positions(manager, uniform):
            positions = (Vector2(*map(float, task.MAP_SIZE * pair)) for pair in uniform.T)
            manager.border = copy.copy(manager.border)
            manager.border.sample = positions.__next__

        self.noise = StepNoise(*(self.rng.random(shape, np.float32) for shape in NOISE_SHAPES))
        feed_positions(self.server.food_manager, self.noise.food_position)
        feed_positions(self.server.thorns_manager, self.noise.thorn_position)
        radii = iter(self.noise.thorn_radius.tolist())
        self.server.thorns_manager._random = SimpleNamespace(
            uniform=lambda low, high: low + (high - low) * next(radii)
        )
        self.tick = 0
        return self.step(list(actions))

    def record_step(self, actions):
        state, step = self.export_state(), self.step_with_noise(actions)
        return Transition(
            state,
            np.int32(actions),
            self.noise,
            self.export_state(),
            np.float32(step.reward),
            np.bool(step.won),
            np.float32(step.view["obs"]),
            np.float32(step.view["state"]),
        )

    def place_player(self, index, x, y, size):
        (ball,) = self.players[index].get_balls()
        ball.position.update(x, y)
        ball.set_size(size)
        ball.check_border()
        self._get_arrays()

    def place_thorn(self, index, x, y, radius):
        thorn = self.server.thorns_manager.get_balls()[index]
        thorn.position.update(x, y)
        thorn.set_size(radius**2)
        self._get_arrays()

    def export_state(self):
        def pad(rows, capacity, width):
            rows = np.float32(rows).reshape(-1, width)
            return np.pad(rows, ((0, capacity - len(rows)), (0, 0))).T

        def export_balls(player):
            balls = sorted(player.get_balls(), key=lambda ball: -ball.size)
            rows = [
                (
                    *(*b.position, *b.vel, *b.vel_last, *b.acc_last, *b.acc_stop, *b.direction),
                    *(b.size, b.age * 10, b.stop_time * 10),
                )
                for b in balls
            ]
            return pad(rows, task.MAX_BALLS, 15)

        def export_passive(balls, capacity, deceleration):
            rows = [
                (
                    *b.position,
                    *(-b.acc / deceleration),
                    b.size,
                    b.move_time * 10 if b.moving else 11,
                )
                for b in balls
            ]
            values = pad(rows, capacity, 6)
            return PassiveBalls(values[:2], values[2:4], values[4], to_ticks(values[5]))

        def to_ticks(values):
            return np.round(values).astype(np.int32)

        server = self.server
        values = np.stack([export_balls(player) for player in self.players], -1)
        food = [tuple(ball.position) for ball in server.food_manager.get_balls()]
        food.sort(key=lambda position: (position[0] // task.FOOD_STRIP_WIDTH, position[1]))
        directions = [tuple(player.get_balls()[0].last_given_acc / 10) for player in self.players]
        return MatchState(
            balls=Balls(*np.split(values[:12], 6), values[12], *to_ticks(values[13:])),
            direction=np.float32(directions).T,
            thorns=export_passive(server.thorns_manager.get_balls(), self.settings.thorns, 10),
            spores=export_passive(
                server.spore_manager.get_balls()[::-1][:MAX_SPORES], MAX_SPORES, 250 / 0.3
            ),
            food=pad(food, task.NUM_FOOD, 2),
            bot_plan_steps=np.int32([bot.actions_queue.qsize() for bot in self._bots]),
            steps=np.int32(self._step_count),
        )

    def _get_bot_action(self, bot):
        """A bot draws whether to stop only if it does not flee, so its draws are fed by purpose."""
        from gobigger.agents import BotAgent, bot_agent

        def feed(values):
            bot_agent.random = SimpleNamespace(random=iter(values.tolist()).__next__)

        def add_noise(direction):
            feed(self.noise.bot_direction[:, index])
            return BotAgent.add_noise_to_direction(bot, direction)

        index = BOTS.index(bot.name)
        feed(self.noise.bot_stop[index, None])
        bot.add_noise_to_direction = add_noise
        return super()._get_bot_action(bot)

    def _wrap_respawn(self, player):
        respawn = player.respawn

        def respawn_at_given_position(position):
            uniform = self.noise.respawn_position[self.tick, :, int(player.name)]
            position.update(*map(float, task.MAP_SIZE * uniform))
            respawn(position)

        return respawn_at_given_position

    def _wrap_tick(self, run_tick):
        def run_tick_in_float32(*arguments):
            run_tick(*arguments)
            self.tick += 1
            # Otherwise a rounding error of 1e-16 would order the equal fragments of a burst.
            for ball in self.server.player_manager.get_balls():
                ball.set_size(float(np.float32(ball.size)))

        return run_tick_in_float32


def stack_batch(items):
    """One tree, with B as the last axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, -1), *items)


def get_compared_fields(state):
    """The fields of `state` by name, with zero for the values that cannot affect a later step."""
    balls, is_stopped = state.balls, ~np.any(state.direction, 0)
    norm = np.linalg.norm(balls.heading, axis=0)
    heading = np.where(norm > 0, balls.heading / np.maximum(norm, 1e-9), 0.5**0.5)
    groups = {
        "balls": balls._replace(
            # In the last tick of braking, the heading is a rounding error.
            heading=heading * (balls.size >= 100) * ~(is_stopped & (balls.brake_age == 10)),
            brake_acceleration=balls.brake_acceleration * is_stopped * (balls.brake_age < 11),
            brake_age=balls.brake_age * is_stopped * (balls.size > 20),
        )
    }
    for name, passive, ticks in (("thorns", state.thorns, 11), ("spores", state.spores, 3)):
        direction = passive.direction * (passive.age < ticks)
        groups[name] = passive._replace(direction=direction, age=passive.age * direction.any(0))
    # The spores that a player ejects in one step are listed in a different order.
    spores = groups["spores"]
    keys = np.where(spores.size > 0, spores.position[0] + np.e * spores.position[1], np.inf)
    order = np.argsort(keys, 0), np.arange(keys.shape[1])
    groups["spores"] = jax.tree.map(lambda x: x[..., *order], spores)

    fields = {key: getattr(state, key) for key in ("direction", "bot_plan_steps", "steps")}
    for name, group in groups.items():
        fields |= {f"{name}.{key}": x * (group.size > 0) for key, x in group._asdict().items()}
    return fields | {"food": state.food}


def find_mismatches(actual, expected, tolerance=0.01):
    """For each transition that differs, the names of its differing fields."""
    mismatches = {}
    actual, expected = get_compared_fields(actual), get_compared_fields(expected)
    for name, values in actual.items():
        is_close = np.abs(values - expected[name]) <= tolerance
        for index in np.flatnonzero(~is_close.all(tuple(range(values.ndim - 1)))):
            mismatches.setdefault(int(index), []).append(name)
    return mismatches
