recipe: paper
bootstrap_timeouts: false  # as in CDS, which defines these tasks

when:
  # Steps are expensive and goals are rare, so Monte Carlo returns are replayed by priority.
  - recipe: tuned
    set:
      reward_scale: 0.1
      num_envs: 8
      replay_ratio: 32
      priority_exponent: 0.6
      gamma: 0.95
      td_lambda: 1
      epsilon: {end: 0.02}
      eval: {episodes: 32}
