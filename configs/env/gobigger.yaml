recipe: paper

when:
  # Episodes have 300 steps, so batches hold few episodes and evaluation is expensive.
  - recipe: paper
    set: {eval: {interval: 50_000}}
  - recipe: tuned
    set:
      reward_scale: 0.1
      gamma: 0.9
      num_envs: 4
      batch_size: 2
      replay_ratio: 16
      epsilon: {anneal_steps: 20_000}
      eval: {episodes: 32}
