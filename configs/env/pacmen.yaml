recipe: tuned

when:
  # Dots are worth reaching only within about 20 steps.
  - recipe: tuned
    set:
      gamma: 0.95
      epsilon: {anneal_steps: 100_000}
      eval: {interval: 50_000}
