when:
  # The authors size clusters without SMAC's no-op and stop. These are the equivalent actions.
  - env: smac
    set: {algo: {idle_actions: [0, 1]}}
  - env: smax
    set: {algo: {idle_actions: [4]}}
  - env: grf
    set: {algo: {idle_actions: [0]}}
  - env: [gobigger, jax_gobigger]
    set: {algo: {idle_actions: [12]}}

  # Against one type of enemy, all attacks have one effect.
  - config: ["*_corridor", "*_27m_vs_30m", "*_6h_vs_8z", "*_5m_vs_6m"]
    set: {algo: {clusters: 3}}

  # This recipe makes an eighth of the updates, too few to train the encoder at the default `lr`.
  - recipe: tuned
    set: {algo: {encoder_lr_scale: 10}}
  # Here `lr` is larger, and a scale of 10 can make the embeddings rank-deficient.
  - recipe: tuned
    env: smax
    collection: sequences
    set: {algo: {encoder_lr_scale: 2}}
  # Otherwise the selector can converge to a role whose targets are dead.
  - recipe: tuned
    set: {algo: {role_fallback: true, restrict_targets: true}}

  # The anneal that starts once the roles are formed.
  - recipe: paper
    set: {epsilon: {anneal_steps: 70_000}}
  - recipe: paper
    config: ["*_3s5z_vs_3s6z", "*_6h_vs_8z", "*_27m_vs_30m", "*gobigger_*"]
    set: {epsilon: {anneal_steps: 500_000}}
