# Our fastest route to a strong policy, the same for every algorithm and on every device.
# These values hold for whole episodes.
num_envs: 16
replay_ratio: 4
td_lambda: 0.6
optimizer: adam
lr: 1e-3
precision: auto
epsilon: {anneal_steps: 100_000}
target: {interval: 0, tau: 0.04}
eval: {interval: 25_000, episodes: 128}

when:
  # The default, where the environment and the algorithm allow it.
  - collection: sequences
    set:
      sequence_length: 16
      num_envs: 32
      batch_size: 16
      buffer_size: 10_000
      replay_ratio: 3
  # SMAX's dense rewards allow step sizes that are unstable on MPE, Pac-Men and GoBigger.
  - collection: sequences
    env: smax
    set: {lr: 3e-3, epsilon: {anneal_steps: 20_000, end: 0.02}, target: {tau: 0.2}}
  - collection: sequences
    env: jax_gobigger
    set:
      buffer_size: 8000
      replay_ratio: 2
      td_lambda: 0.8
      epsilon: {anneal_steps: 20_000}
      target: {tau: 0.05}
