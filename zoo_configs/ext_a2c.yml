# docs/results.md has the scores of the entries that are not marked as untuned.

CartPole-v1:
  n_timesteps: 100000
  n_envs: 8
  policy: MlpPolicy
  learning_rate: lin_2e-3
  gamma: 0.98

# Untuned.
default:
  n_timesteps: !!float 5e5
  n_envs: 8
  policy: MlpPolicy

# Untuned: the zoo's own settings for A2C.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: !!float 1e7
  n_envs: 16
  policy: CnnPolicy
  ent_coef: 0.01
  vf_coef: 0.25
  policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"
