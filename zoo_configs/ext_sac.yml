# docs/results.md has the scores of the entries that are not marked as untuned.

# Untuned: the settings of `SAC.auto`.
default:
  n_timesteps: 100000
  policy: MlpPolicy
  auto_scale: true
  learning_starts: 1000
  batch_size: 128
  policy_kwargs: "dict(net_arch=dict(pi=[128, 128], qf=[128, 128, 128]))"
  learning_rate: linear(start=2e-3, end=4e-5)
  gamma: 0.99
  n_steps: 1
  train_freq: 1
  tau: 0.01
  n_atoms: 51
  batch_norm: true
  policy_delay: 3
  target_entropy: auto_0.5
  noise_repeat: 64
