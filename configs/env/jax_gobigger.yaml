when:
  - recipe: paper
    set: {epsilon: {anneal_steps: 500_000}, eval: {interval: 50_000}}
  - recipe: tuned
    set:
      reward_scale: 0.1
      gamma: 0.96
      max_grad_norm: 0.5  # eating a thorn or a player is worth up to 100 food balls
      # The state has over 900 features, so wider mixers are slower and learn later.
      network: {hypernet: 16, mixer_embed: 8}
      eval: {interval: 100_000, episodes: 32}
  # Episodes have 300 steps, so batches and the replay buffer hold few of them.
  - recipe: tuned
    collection: episodes
    set: {num_envs: 4, batch_size: 2, buffer_size: 750, replay_ratio: 16, epsilon: {anneal_steps: 20_000}}
