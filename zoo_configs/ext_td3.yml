# docs/results.md has the scores of the entries that are not marked as untuned.

# Untuned: the settings of `TD3.auto`.
default:
  n_timesteps: 100000
  policy: MlpPolicy
  auto_scale: true
  learning_starts: 1000
  batch_size: 128
  n_steps: 1
  layer_norm: true
  policy_kwargs: "dict(net_arch=[64, 64])"
  learning_rate: linear(start=3e-3, end=1e-5)
  gamma: 0.98
  train_freq: 1
  tau: 0.05
  action_noise_std: linear(start=0.3, end=0.05)
  saturation_penalty: 0.003
  huber_delta: 0.1
