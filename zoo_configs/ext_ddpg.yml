# docs/results.md has the scores of the entries that are not marked as untuned.

Pendulum-v1:
  n_timesteps: 20000
  policy: MlpPolicy
  learning_rate: linear(start=2e-3, end=2e-4)
  batch_size: 128
  gamma: 0.98
  tau: 0.01
  action_noise_std: 0.1
  policy_kwargs: "dict(net_arch=[64, 64])"

MountainCarContinuous-v0:
  n_timesteps: 60000
  policy: MlpPolicy
  normalize: "dict(norm_obs=True, norm_reward=False)"
  learning_rate: lin_2e-4
  critic_learning_rate: lin_2e-3
  batch_size: 128
  train_freq: 2
  gamma: 0.995
  n_steps: 5
  tau: 0.01
  noise_type: ornstein-uhlenbeck
  noise_std: 1.5  # Strong, slow noise swings the car up to its only reward.
  policy_kwargs: "dict(net_arch=[64, 64])"

LunarLanderContinuous-v3:
  n_timesteps: 300000
  policy: MlpPolicy
  normalize: "dict(norm_obs=False, norm_reward=True)"
  learning_rate: lin_2e-4
  critic_learning_rate: lin_1.5e-3
  learning_starts: 10000
  batch_size: 128
  train_freq: 2
  gamma: 0.995
  n_steps: 5
  tau: 0.01
  action_noise_std: 0.2
  policy_kwargs: "dict(net_arch=[128, 128])"

InvertedPendulum-v5:
  n_timesteps: 30000
  policy: MlpPolicy
  normalize: "dict(norm_obs=True, norm_reward=False)"
  learning_rate: lin_3e-4
  critic_learning_rate: lin_1.5e-3
  learning_starts: 1000
  batch_size: 128
  gamma: 0.99
  n_steps: 5
  tau: 0.01
  action_noise_std: 0.1
  policy_kwargs: "dict(net_arch=[128, 128])"

Reacher-v5:
  n_timesteps: 60000
  policy: MlpPolicy
  normalize: "dict(norm_obs=True, norm_reward=False)"
  learning_rate: lin_3e-4
  critic_learning_rate: lin_1.5e-3
  learning_starts: 1000
  batch_size: 128
  gamma: 0.9
  tau: 0.01
  action_noise_std: 0.1
  policy_kwargs: "dict(net_arch=[128, 128])"

# Untuned: the settings of `DDPG.auto`.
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
