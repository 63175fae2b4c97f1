env: {name: jax_gobigger, thorns: 0}
total_steps: 400_000

when:
  - recipe: tuned
    set: {lr_decay: {steps: 400_000}}
