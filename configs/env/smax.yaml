reward_scale: 10  # the return of a won battle is then 20, as in SMAC
bootstrap_timeouts: false  # SMAC's convention
