env: {name: smax, map: corridor}
total_steps: 2_000_000

when:
  # A replayed step is dear with 30 units, so make the recipe's number of updates on half the batch.
  - recipe: tuned
    collection: episodes
    set: {batch_size: 16, replay_ratio: 2, lr: 2e-3, target: {tau: 0.1}}
