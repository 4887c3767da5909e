"""A3C on CartPole, with two worker processes. It needs Ray: pip install 'sb3-ext[ray]'."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import A3C, load

if __name__ == "__main__":
    A3C("MlpPolicy", "CartPole-v1", n_workers=2, verbose=1).learn(60_000, log_interval=500).save("a3c_cartpole")
    mean, std = evaluate_policy(load("a3c_cartpole"), make_vec_env("CartPole-v1", 10))
    print(f"Return: {mean:.0f} +- {std:.0f}")
