# docs/results.md has the scores of the entries that are not marked as untuned.

CartPole-v1:
  n_timesteps: 50000
  policy: MlpPolicy
  learning_rate: lin_3e-3
  buffer_size: 100000
  learning_starts: 1000
  batch_size: 64
  train_freq: 2
  n_steps: 3
  target_update_interval: 100
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  n_quantiles: 10
  double_q: true
  dueling: avg

Acrobot-v1:
  n_timesteps: 100000
  policy: MlpPolicy
  learning_rate: lin_6e-3
  buffer_size: 100000
  learning_starts: 1000
  batch_size: 256
  train_freq: 2
  n_steps: 3
  target_update_interval: 250
  exploration_fraction: 0.5
  exploration_final_eps: 0.2
  param_noise: true
  n_quantiles: 10
  kappa: 20
  double_q: true
  dueling: avg
  layer_norm: true
  policy_kwargs: "dict(net_arch=[128, 128])"

MountainCar-v0:
  n_timesteps: 60000
  policy: MlpPolicy
  normalize: "dict(norm_obs=True, norm_reward=False)"
  learning_rate: lin_3e-3
  buffer_size: 100000
  learning_starts: 1000
  batch_size: 128
  train_freq: 4
  gamma: 0.98
  n_steps: 5
  target_update_interval: 500
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  param_noise: true
  n_quantiles: 10
  double_q: true
  dueling: avg

LunarLander-v3:
  n_timesteps: 100000
  policy: MlpPolicy
  learning_rate: lin_1.5e-3
  buffer_size: 50000
  learning_starts: 1000
  batch_size: 128
  train_freq: 2
  gamma: 0.995
  n_steps: 5
  target_update_interval: 250
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  n_quantiles: 16
  kappa: 20
  double_q: true
  dueling: avg
  layer_norm: true
  policy_kwargs: "dict(net_arch=[128, 128])"

# Untuned: the settings of `QRDQN.auto`.
default:
  n_timesteps: 100000
  policy: MlpPolicy
  auto_scale: true
  learning_starts: 1000
  batch_size: 128
  n_steps: 3
  recency: 3.0
  layer_norm: true
  policy_kwargs: "dict(net_arch=[64, 64])"
  learning_rate: linear(start=2e-3, end=2e-5)
  buffer_size: 100000
  train_freq: 4
  target_update_interval: 100
  exploration_initial_eps: 1.0
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  double_q: true
  dueling: avg
  n_quantiles: 10

# Untuned: after Dabney et al. (2018).
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  buffer_size: 1000000
  batch_size: 32
  train_freq: 4
  learning_rate: !!float 5e-5
  learning_starts: 50000
  target_update_interval: 10000
  exploration_fraction: 0.025
  exploration_final_eps: 0.01
  n_quantiles: 200
