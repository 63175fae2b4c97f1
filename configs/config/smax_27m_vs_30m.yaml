env: {name: smax, map: 27m_vs_30m}
total_steps: 2_000_000
sequence_length: null  # this preset was tuned on whole episodes

when:
  # A replayed step is expensive with 57 units, so replay fewer of them.
  - recipe: tuned
    set:
      batch_size: 16
      replay_ratio: 2
      lr: 2e-3
      target: {tau: 0.1}
      epsilon: {anneal_steps: 100_000, end: 0.05}
  - recipe: tuned
    collection: sequences
    set: {batch_size: 32}
