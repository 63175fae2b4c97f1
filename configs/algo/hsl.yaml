# Table 2 of the paper. A task on SMAX takes the row of the SMAC map that it is named after.
when:
  - config: "*_mmm2"
    set: {algo: {skills: 4, beta_s: 0.01, beta_m: 0.1, alpha_1: 1, alpha_2: -0.1}}
  - config: "*_3s5z_vs_3s6z"
    set: {algo: {skills: 4, beta_s: 0.01, beta_m: 0.01, alpha_1: 1, alpha_2: -0.1}}
  - config: ["*_27m_vs_30m", "*_6h_vs_8z", "*_5m_vs_6m"]
    set: {algo: {skills: 3, beta_s: 0.01, beta_m: 0.1, alpha_1: 1, alpha_2: -0.1}}
  - config: "*_corridor"
    set: {algo: {skills: 3, beta_s: 0.01, beta_m: 1, alpha_1: 1, alpha_2: 0.1}}
  - config: grf_3_vs_1_with_keeper
    set: {algo: {skills: 3, beta_s: 0.1, beta_m: 1, alpha_1: 1, alpha_2: 1}}
  - config: grf_counterattack_hard
    set: {algo: {skills: 4, beta_s: 0.1, beta_m: 0.1, alpha_1: 1, alpha_2: 0.1}}
  - config: grf_corner
    set: {algo: {skills: 5, beta_s: 0.1, beta_m: 1, alpha_1: 1, alpha_2: 0.01}}
  - config: "*gobigger_3v3"
    set: {algo: {skills: 3, beta_s: 0.1, beta_m: 1, alpha_1: 0.1, alpha_2: 1}}
  - config: "*gobigger_3v3_thorn"
    set: {algo: {skills: 3, beta_s: 0.1, beta_m: 1, alpha_1: 0.1, alpha_2: 0.1}}
  - env: [grf, gobigger, jax_gobigger]
    set: {algo: {cosine_scale: 0.1}}

  - recipe: tuned
    set: {algo: {beta_m: 0.01}}
  # With Table 2's selector bonus, trained agents mostly converge to one skill.
  - recipe: tuned
    env: smax
    set: {algo: {selector_bonus: team, beta_s: 1, skill_scale: 0.1}}
  - recipe: tuned
    env: jax_gobigger
    set: {algo: {skill_scale: 0.1}}
  # Identical agents must split up, so each is rewarded for a skill that the others lack.
  - recipe: tuned
    env: pacmen
    set: {algo: {skills: 4, selector_bonus: agent, beta_s: 1, skill_scale: 0.1}}
  # Sequences make more updates per step, so the encoder gets as many as on whole episodes.
  - recipe: tuned
    collection: sequences
    set: {algo: {encoder_steps: 20_000}}
