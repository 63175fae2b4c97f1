"""PettingZoo environments for the adapter's tests."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """Heterogeneous agents with masks and no state. `first` ends at step 2, `last` at step 4."""

    possible_agents = ("first", "last")

    def observation_space(self, agent):
        if agent == "first":
            return spaces.Discrete(5)
        return spaces.Dict(observation=spaces.Box(0, 9, (1, 2)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(2, start=10) if agent == "first" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe()

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        obs, infos = self.observe()
        done = {agent: self.time == (2 if agent == "first" else 4) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not done[agent]]
        return obs, dict(actions), done, dict.fromkeys(done, False), infos

    def observe(self):
        last = {"observation": np.array([[self.time, 7]]), "action_mask": np.array([0, 1, 1])}
        obs = {"first": self.time, "last": last}
        infos = {"first": {"action_mask": np.array([0, 1])}, "last": {}}
        return {a: obs[a] for a in self.agents}, {a: infos[a] for a in self.agents}


class Configurable(ParallelEnv):
    """Two agents for four steps. `a` earns 1 per step; `b` earns 0.2, or leaves with action 1."""

    metadata = {}  # noqa: RUF012
    max_cycles = 4

    def __init__(self, variant="", names=("a", "b")):
        self.variant, self.possible_agents = variant, list(names)
        if variant == "state_attribute":
            self.state = np.zeros(7)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,), int if self.variant == "integer_space" else np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        self.time += 1
        first, second = self.possible_agents
        left = {first: False, second: bool(actions.get(second))}
        rewards = {first: 1, second: 0.2 * (not left[second])}
        match self.variant:
            case "zero_sum":
                rewards = {first: 1, second: -1}
                left[second] = False
            case "opposed":
                rewards = {first: 3 * actions[first], second: 5 - actions[first]}
                left[second] = False
            case "nan_reward":
                rewards[first] = np.nan
            case "raises":
                raise KeyError("missing\nkey")
        rewards, terminations = ({a: x[a] for a in self.agents} for x in (rewards, left))
        if self.variant == "unknown_agent":
            rewards = dict(enumerate(rewards.values()))
        truncations = dict.fromkeys(self.agents, self.time == self.max_cycles)
        obs = self.observe()
        if self.variant != "keeps_agents":
            self.agents = [a for a in self.agents if not (terminations[a] or truncations[a])]
        if self.variant == "no_final_observation":
            obs = self.observe()
        return obs, rewards, terminations, truncations, {}

    def state(self):
        if self.variant != "dict_state":
            raise NotImplementedError
        return {"time": self.time, "agents": {agent: np.ones(2) for agent in self.agents}}

    def observe(self):
        value = np.full(2 if self.variant == "wrong_size" else 1, self.time + 0.5)
        if self.variant in ("undeclared_mask", "wrong_mask"):
            mask = [1, 0] if self.variant == "undeclared_mask" else [1]
            value = {"observation": value, "action_mask": np.array(mask)}
        return dict.fromkeys(self.agents, value)
