# docs/results.md has the scores of the entries that are not marked as untuned.

# What is not given is the class's default.
Walker2d-v5: &locomotion
  n_timesteps: 100000
  policy: MlpPolicy
  learning_starts: 3000
  learning_rate: linear(start=1e-3, end=2e-5)
  critic_learning_rate: linear(start=2e-3, end=5e-5)
  # Always high, Hopper often only stands; always low, Walker2d only dives.
  gamma: linear(start=0.98, end=0.996, until=0.35)
  train_freq: 16  # Updates in a row find the weights in the processor's cache.
  gradient_steps: 32

Hopper-v5: *locomotion

HalfCheetah-v5: *locomotion

LunarLanderContinuous-v3: &small
  n_timesteps: 100000
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[64, 64])"
  learning_rate: linear(start=1e-3, end=2e-5)
  critic_learning_rate: linear(start=2e-3, end=5e-5)
  train_freq: 16
  gradient_steps: 16

InvertedPendulum-v5:
  <<: *small
  n_timesteps: 30000

Pendulum-v1:
  <<: *small
  n_timesteps: 10000

BipedalWalker-v3:
  <<: *small
  n_timesteps: 300000
  learning_starts: 10000
  gradient_steps: 8

# Untuned: the settings of `D4PG.auto`.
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
