env: {name: smax, map: MMM2}
total_steps: 1_000_000

when:
  # More environments amortise a GPU's kernel launches, and cost no sample efficiency on this map.
  - recipe: tuned
    collection: sequences
    set: {num_envs: 128}
