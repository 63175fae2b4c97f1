env: {name: smax, map: smacv2_20_units}
total_steps: 10_000_000
