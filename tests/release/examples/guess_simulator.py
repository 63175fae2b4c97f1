# guess_simulator.py
# ruff: noqa: B905, RUF012
import random

from hsl_jax.envs.host.simulators.base import Simulator, Step
from hsl_jax.envs.spec import EnvSpec


class Guess(Simulator):
    """Each agent is paid for repeating the digit that it sees."""

    fields = {"obs": "float32", "state": "float32"}  # add "available" and "alive" if they vary
    spec = EnvSpec(num_agents=2, num_actions=2, obs_size=1, state_size=2, max_steps=5)

    def reset(self, seed):
        self.random = random.Random(seed)
        return self.deal()

    def step(self, actions):
        reward = sum(action == digit for action, digit in zip(actions, self.digits))
        return Step(self.deal(), reward)

    def deal(self):
        self.digits = self.random.choices((0, 1), k=2)
        return {"obs": [[digit] for digit in self.digits], "state": self.digits}
