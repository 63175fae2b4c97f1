env: {name: smax, map: smacv2_10_units}
total_steps: 10_000_000

when:
  # Kinds and starts are random, so units are read as sets. Chosen with QMIX on 5 units.
  - recipe: tuned
    set:
      network: {unit_embed: 32}
      replay_ratio: 2
      lr: 1e-3
      target: {tau: 0.1}
      epsilon: {anneal_steps: 100_000}
