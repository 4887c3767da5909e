"""DDPG with parameter noise and a hand-written controller, on a task where it finds no reward by itself."""

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import DDPG


def push_the_way_you_move(observations):
    return np.where(observations[:, 1:] >= 0, 1.0, -1.0)


model = DDPG(
    "MlpPolicy",
    "MountainCarContinuous-v0",
    batch_size=128,
    policy_kwargs={"net_arch": [64, 64]},
    param_noise=True,
    expert=push_the_way_you_move,
    seed=0,
).learn(15_000)
print("Mean return, without the expert:", evaluate_policy(model, model.get_env(), n_eval_episodes=20)[0])
