import numpy as np

import hsl_jax

policy = hsl_jax.load_policy("runs/qmix", seed=1)
obs = np.zeros((policy.spec.num_agents, policy.spec.obs_size))  # from your environment
available = np.ones((policy.spec.num_agents, policy.spec.num_actions), bool)

state = policy.start()  # again for each episode
for _ in range(3):
    state, decision = policy.step(state, obs, available)
    print(decision.action, decision.skill)  # one for each agent; skill is None for QMIX
