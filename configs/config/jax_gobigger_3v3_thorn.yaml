env: {name: jax_gobigger, thorns: 4}
total_steps: 2_000_000

when:
  # Thorns make rewards heavy-tailed, so the targets look less far ahead.
  - recipe: tuned
    set:
      gamma: 0.93
      td_lambda: 0.6
      lr_decay: {steps: 2_000_000}
      epsilon: {end: 0.01}
  - recipe: tuned
    collection: sequences
    set: {batch_size: 32, replay_ratio: 4}
