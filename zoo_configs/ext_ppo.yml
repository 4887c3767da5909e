# The zoo's own PPO entries work too: pass `-conf` with the path of rl_zoo3's `hyperparams/ppo.yml`.

# Untuned: the settings of `PPO.auto`.
default:
  n_timesteps: !!float 1e6
  policy: MlpPolicy
  auto_scale: true
  learning_rate: linear(start=1e-3, end=2e-5)
  n_steps: 2048
  batch_size: 128
  gamma: 0.995
  gae_lambda: 0.85

# Untuned: the settings of Schulman et al. (2017) for Atari.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: !!float 1e7
  n_envs: 8
  policy: CnnPolicy
  n_steps: 128
  n_epochs: 3
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  vf_coef: 1.0
  ent_coef: 0.01
