env: {name: pacmen, size: tiny}
total_steps: 1_000_000
