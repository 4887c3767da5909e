# A3C's defaults, whose scores are in docs/actor-critic.md.
CartPole-v1:
  n_timesteps: !!float 6e4
  policy: MlpPolicy

# Untuned.
default:
  n_timesteps: !!float 5e5
  n_workers: 4
  policy: MlpPolicy

# Untuned: A3C's small network, and its RMSprop with epsilon 0.1 inside the root.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: !!float 2e7
  policy: CnnPolicy
  n_workers: 16
  n_steps: 5
  gamma: 0.99
  learning_rate: lin_7e-4
  ent_coef: 0.001
  max_grad_norm: 40
  policy_kwargs: "dict(features_extractor_class=A3CCNN, net_arch=[], optimizer_class=RMSpropTFLike,
    optimizer_kwargs=dict(alpha=0.99, eps=0.1))"
