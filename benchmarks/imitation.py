"""Learning from an expert, each task beside the same run without one. The agent is evaluated alone.

python -m benchmarks.imitation
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import runs
from sb3_ext import DDPG, DQN
from sb3_ext.experts import record
from sb3_ext.study import plot
from sb3_ext.study.cases import Case
from sb3_ext.study.curve import Curve

SEEDS = range(101, 106)
EPISODES = 50


def push_the_way_you_move(observations):
    return np.where(observations[:, 1:] >= 0, 1.0, -1.0)


def push_discretely(observations):
    return np.where(observations[:, 1] >= 0, 2, 0)


def weak_swing(observations):
    """Pumps energy into the pendulum with a third of the torque, and balances near the top."""
    cos, sin, speed = observations.T
    balance = -10 * sin - 2 * speed
    pump = np.sign(speed + 1e-6) * np.sign(15 * (1 - cos) - speed**2 / 2)
    return np.clip(np.where(cos > 0.95, balance, pump), -0.7, 0.7)[:, None]


@dataclass
class Task:
    algorithm: Any
    steps: int
    expert: Any
    settings: dict
    imitation: dict
    recorded_episodes: int = 0


SMALL = {"batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
CAR = {
    "learning_rate": "lin_2e-3",
    "batch_size": 64,
    "train_freq": 2,
    "n_steps": 3,
    "target_update_interval": 250,
    "exploration_initial_eps": 0.1,
    "exploration_final_eps": 0.02,
    "double_q": True,
}
TASKS = {
    "MountainCarContinuous-v0": Task(DDPG, 15_000, push_the_way_you_move, {**SMALL, "action_noise_std": 0.2}, {}),
    "MountainCar-v0": Task(DQN, 40_000, push_discretely, CAR, {"pretrain_steps": 2000}, recorded_episodes=20),
    "Pendulum-v1": Task(DDPG, 15_000, weak_swing, {**SMALL, "action_noise_std": 0.1, "gamma": 0.98}, {}),
}


def run(env_id: str, variant: str, seed: int) -> dict:
    task, options = TASKS[env_id], {}
    if variant == "with the expert" and task.recorded_episodes:
        options = {"demonstrations": record(task.expert, env_id, task.recorded_episodes, seed=seed), **task.imitation}
    elif variant == "with the expert":
        options = {"expert": task.expert, **task.imitation}
    training_env = make_vec_env(env_id)
    if env_id == "MountainCar-v0":  # The velocity's scale is far below the position's.
        training_env = VecNormalize(training_env, norm_reward=False)
    model, env = task.algorithm("MlpPolicy", training_env, seed=seed, **task.settings, **options), gym.make(env_id)
    curve = Curve(task.steps, 10, lambda model: runs.score(model, env, 3))
    model.learn(task.steps, curve)
    return {"score": runs.score(model, env, EPISODES), "steps": task.steps, "curve": curve.values}


def expert_score(env_id: str) -> float:
    expert = TASKS[env_id].expert
    return runs.mean_return(lambda observation: expert(observation[None])[0], gym.make(env_id), EPISODES)


CASES = [
    Case(env_id, task.algorithm.__name__, variant, SEEDS, {"learns": variant}, partial(run, env_id, variant))
    for env_id, task in TASKS.items()
    for variant in ("with the expert", "alone")
]

if __name__ == "__main__":
    study = runs.train_missing(runs.study("imitation", CASES), __doc__)
    for case in CASES:
        print(f"{case}: median {np.median(study.scores(case)):.1f} of {study.scores(case)}")
    figure = plot.curves(study, "return of the agent alone")
    for axes, env_id in zip(figure.axes, TASKS, strict=True):
        teacher = expert_score(env_id)
        print(f"{env_id}, the expert: {teacher}")
        axes.axhline(teacher, color="black", linestyle="--", linewidth=1, label="the expert")
        axes.legend(fontsize="small")
    figure.savefig(runs.IMAGES / "imitation.png")
