env: {name: smax, map: smacv2_5_units}
total_steps: 10_000_000
