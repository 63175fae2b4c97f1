# The authors' settings. A task on SMAX takes those of the map that it is named after, and a task
# that they did not run takes those of 5m_vs_6m, or on GRF those of their two football tasks.
when:
  - config: "*_mmm2"
    set: {algo: {beta: 0.07}}
  - config: "*_3s5z_vs_3s6z"
    set: {algo: {beta: 0.03}}
  - config: "*_6h_vs_8z"
    set: {algo: {beta: 0.1}}
  - config: "*_corridor"
    set: {algo: {beta: 0.1, beta_1: 0.5, beta_2: 0.5, fade_start: 1_000_000}}
  - env: grf
    set: {algo: {beta: 0.05, beta_1: 0.5, mixer: qmix, predictor_lr: 3e-4}}

  # QPLEX's schedule.
  - recipe: paper
    set: {replay_ratio: 64, learning_starts: 100, target: {interval: 100}}
  - recipe: paper
    config: "*_mmm2"
    set: {epsilon: {anneal_steps: 500_000}}
  - recipe: paper
    env: grf
    set:
      batch_size: 8
      replay_ratio: 8
      learning_starts: 32
      priority_exponent: 0.3
      target: {interval: 200}

  - recipe: tuned
    set: {algo: {predictor_stride: 8}}
  # The same mixer as `algo=qplex`. CDS's authors leave both options off.
  - recipe: tuned
    config: "*_mmm2"
    set: {algo: {weighted_heads: true, q_in_keys: true}}
  - recipe: tuned
    config: "*_3s5z_vs_3s6z"
    set: {algo: {weighted_heads: true}}
  - recipe: tuned
    env: grf
    set: {algo: {beta: 0.005}}  # this recipe scales the task's reward by 0.1
  - recipe: tuned
    env: jax_gobigger
    set: {algo: {beta: 0.001}}  # likewise
  # The reward is in squared units of observation. On SMAX, with the authors' weights, its
  # negative mean outweighs the task's reward, and agents learn to die early.
  - recipe: tuned
    env: smax
    set: {algo: {beta: 0.003}}
