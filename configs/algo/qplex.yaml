# The authors' online SMAC settings. A task on SMAX takes those of the map that it is named after.
when:
  - config: "*_mmm2"
    set: {algo: {weighted_heads: true, q_in_keys: true}}
  - config: "*_3s5z_vs_3s6z"
    set: {algo: {weighted_heads: true}}

  # Two updates per episode. The authors' counter advances once per update, so their target
  # interval of 200 is 100 episodes.
  - recipe: paper
    set: {replay_ratio: 64, learning_starts: 100, target: {interval: 100}}
