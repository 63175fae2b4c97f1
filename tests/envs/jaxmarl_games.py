"""JaxMARL environments and wrappers for the adapter's tests."""

import jax
import jax.numpy as jnp
from jaxmarl.environments import MultiAgentEnv
from jaxmarl.environments.spaces import Discrete
from jaxmarl.wrappers.baselines import JaxMARLWrapper, LogWrapper


class Counter(MultiAgentEnv):
    """Each agent's reward is its action. The state counts steps, and ends the episode at 3."""

    max_steps = 3

    def __init__(self, variant="", names=("a", "b")):
        super().__init__(num_agents=2)
        self.variant, self.agents = variant, list(names)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, key):
        return self.get_obs(jnp.int32(0)), jnp.int32(0)

    def step_env(self, key, state, actions):
        state += 0.5 if self.variant == "promotes_state" else 1
        rewards = {agent: 1.0 * action for agent, action in actions.items()}
        if self.variant == "opposed":
            rewards["b"] = 9 - 2 * rewards["a"]
        if self.variant == "vector_reward":
            rewards["b"] = jnp.ones(2)
        dones = dict.fromkeys([*self.agents, "__all__"], state >= self.max_steps)
        return self.get_obs(state), state, rewards, dones, {}

    def get_obs(self, state):
        obs = state[None]
        if self.variant == "dict_obs":
            obs = {"time": obs, "grid": jnp.full((1, 2), 7), "action_mask": jnp.array([0, 1, 1])}
        return dict.fromkeys(self.agents, obs)

    def get_avail_actions(self, state):
        masks = {"stub_mask": [1, 1], "wrong_mask": [1, 0]}
        return dict.fromkeys(self.agents, jnp.array(masks.get(self.variant, [1, state != 1, 1])))


class AutoResetCounter(Counter):
    def step(self, key, state, actions):
        _, state, *results = self.step_env(key, state, actions)
        return self.get_obs(state % 3), state % 3, *results


class ScaleRewards(JaxMARLWrapper):
    def step(self, key, state, actions):
        obs, state, rewards, dones, infos = self._env.step(key, state, actions)
        return obs, state, jax.tree.map(lambda reward: 10 * reward, rewards), dones, infos


def make_scaled_game():
    return ScaleRewards(Counter())


def make_logged_game():
    return LogWrapper(ScaleRewards(Counter()))


def make_logged_battle():
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario
    from jaxmarl.wrappers.baselines import SMAXLogWrapper

    return SMAXLogWrapper(HeuristicEnemySMAX(scenario=map_name_to_scenario("3m")))
