"""Train C51 on CartPole, save it, load it and score it. `make demo` runs this."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import C51, load

C51.auto("CartPole-v1", seed=0).learn(50_000, progress_bar=True).save("c51_cartpole")

model = load("c51_cartpole", env="CartPole-v1")
mean, std = evaluate_policy(model, model.get_env(), n_eval_episodes=20)
print(f"Saved and loaded c51_cartpole.zip. Mean return over 20 episodes: {mean:.0f} +/- {std:.0f} (the best is 500)")
