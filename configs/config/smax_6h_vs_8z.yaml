env: {name: smax, map: 6h_vs_8z}
total_steps: 1_000_000

when:
  # Learning here is limited by the number of updates, for every algorithm.
  - recipe: tuned
    collection: episodes
    set: {batch_size: 16, lr: 2e-3, target: {tau: 0.1}, epsilon: {anneal_steps: 50_000}}
