# SB3's own defaults, for a stock id on any environment.
default:
  policy: MlpPolicy
  n_timesteps: 100000
