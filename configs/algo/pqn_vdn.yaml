# These entries replace the off-policy schedules of the recipes, environments and presets.
when:
  # JaxMARL's pqn_vdn_rnn_smax.yaml. Its schedules are fractions of 10 million steps.
  - recipe: paper
    set:
      num_envs: 128
      batch_size: 8
      td_lambda: 0.85
      optimizer: radam
      lr: 2.5e-4
      lr_decay: {steps: 10_000_000, final_scale: 0}
      max_grad_norm: 1
      epsilon: {anneal_steps: 1_000_000, end: 0.01}
      network: {hidden: 512}
      algo: {last_action: false}
  - recipe: paper
    collection: sequences
    set: {sequence_length: 128}
  - recipe: tuned
    set:
      num_envs: 128
      batch_size: 16
      td_lambda: 0.6
      lr: 3e-3
      lr_decay: {steps: 1_500_000}
      epsilon: {anneal_steps: 50_000, end: 0.03}
      network: {hidden: 32}
      algo: {epochs: 2, layers: 1, advantage_scale: 0.3, stored_targets: true}
  # These tasks need long exploration.
  - recipe: tuned
    config: ["*_5m_vs_6m", "*_3s5z_vs_3s6z", "pacmen"]
    set: {epsilon: {anneal_steps: 500_000}, lr_decay: {steps: 3_000_000}}
  # Each environment of a host simulator is a process, so there are few.
  - collection: episodes
    set: {num_envs: 8, batch_size: 4}
  - recipe: tuned
    collection: episodes
    set: {lr: 1e-3}
