env: {name: smax, map: 5m_vs_6m}
total_steps: 3_000_000
sequence_length: null  # sequences learn here only if they are longer than an episode

when:
  # The winning tactic doubles a battle's length and is found by chance: explore for longer, do not
  # discount it, and spend the time on fresh episodes.
  - recipe: tuned
    set:
      gamma: 0.999
      td_lambda: 0.9
      batch_size: 16
      replay_ratio: 2
      lr: 1e-3
      epsilon: {anneal_steps: 800_000, end: 0.05}
      target: {tau: 0.04}
  - recipe: tuned
    collection: sequences
    set: {batch_size: 32}
