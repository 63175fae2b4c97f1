env: {name: smax, map: 3s5z_vs_3s6z}
total_steps: 5_000_000
sequence_length: null  # this preset was tuned on whole episodes

when:
  # Won battles last about 80 steps, and a discount of 0.99 would more than halve their bonus.
  - recipe: tuned
    set:
      gamma: 0.999
      td_lambda: 0.8
      batch_size: 16
      replay_ratio: 2
      lr: 1e-3
      target: {tau: 0.1}
      network: {unit_embed: 32}
      epsilon: {anneal_steps: 300_000, end: 0.05}
  - recipe: tuned
    collection: sequences
    set: {batch_size: 48, buffer_size: 20_000}
