"""NAF, Q-learning for continuous actions, on Pendulum."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import NAF

model = NAF("MlpPolicy", "Pendulum-v1", seed=0).learn(20_000)
print("Mean return:", evaluate_policy(model, model.get_env(), n_eval_episodes=20)[0])
