# docs/results.md has the scores of the entries that are not marked as untuned.

# Untuned: the settings of `SAC.auto`.
default:
  n_timesteps: 100000
  policy: MlpPolicy
  auto_scale: true
  learning_starts: 3000
  batch_size: 128
  policy_kwargs: "dict(net_arch=[128, 128])"
  learning_rate: linear(start=2e-3, end=5e-5)
  gamma: 0.99
  n_steps: 1
  train_freq: 1
  tau: 0.03
  recency: 5.0
  n_atoms: 51
  batch_norm: true
  policy_delay: 3
  target_entropy: auto_0.5
  warm_up_repeat: 32
