# These entries replace the off-policy schedules of the recipes, environments and presets.
when:
  # JaxMARL's mappo_homogenous_rnn_smax.yaml. Its learning rate decays over 10 million steps.
  - recipe: paper
    set:
      num_envs: 128
      batch_size: 32
      td_lambda: 0.95
      optimizer: adam
      lr: 2e-3
      lr_decay: {steps: 10_000_000, final_scale: 0}
      max_grad_norm: 0.25
      network: {hidden: 128}
      algo: {clip: 0.2, value_clip: 0.2, entropy_weight: 0, agent_ids: false, last_action: false}
  - recipe: paper
    collection: sequences
    set: {sequence_length: 128}
  - recipe: paper
    env: smax
    set: {reward_scale: 1}
  - recipe: tuned
    set:
      num_envs: 128
      batch_size: 32
      td_lambda: 0.8
      lr: 6e-3
      lr_decay: {steps: 1_500_000}
      max_grad_norm: 0.5
      network: {hidden: 32}
      algo: {epochs: 2, entropy_weight: 0.005, critic_per_agent: false}
  # Each environment of a host simulator is a process, so rollouts are small and steps cautious.
  - collection: episodes
    set: {num_envs: 8, batch_size: 8, lr: 1e-3, algo: {epochs: 4}}
