"""Learning from an expert, each task beside the same run without one. The agent is evaluated alone.

python -m benchmarks.imitation
"""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import runs
from sb3_ext import DDPG, DQN
from sb3_ext.experts import record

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


def run(name: str, seed: int) -> dict:
    env_id, variant = name.split(" ", 1)
    task, options = TASKS[env_id], {}
    if variant == "with the expert" and task.recorded_episodes:
        options = {"demonstrations": record(task.expert, env_id, task.recorded_episodes, seed=seed), **task.imitation}
    elif variant == "with the expert":
        options = {"expert": task.expert, **task.imitation}
    training_env = make_vec_env(env_id)
    if env_id == "MountainCar-v0":  # The velocity's scale is far below the position's.
        training_env = VecNormalize(training_env, norm_reward=False)
    model, env = task.algorithm("MlpPolicy", training_env, seed=seed, **task.settings, **options), gym.make(env_id)
    curve = runs.Curve(task.steps, 10, lambda model: runs.score(model, env, 3))
    return {"score": runs.score(model.learn(task.steps, curve), env, EPISODES), "curve": curve.values}


def expert_score(env_id: str) -> float:
    expert = TASKS[env_id].expert
    return float(np.mean(runs.returns(lambda observation: expert(observation[None])[0], gym.make(env_id), EPISODES)))


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    names = [f"{env_id} {variant}" for env_id in TASKS for variant in ("with the expert", "alone")]
    results = runs.run_missing("imitation", __doc__, run, names, SEEDS)
    figure, panels = plt.subplots(1, len(TASKS), figsize=(11, 3.3), layout="constrained")
    for axes, (env_id, task) in zip(panels, TASKS.items(), strict=True):
        teacher = expert_score(env_id)
        print(f"{env_id}, the expert: {teacher:.1f}")
        axes.axhline(teacher, color="black", linestyle="--", linewidth=1, label="the expert")
        for name in (name for name in names if name.startswith(env_id) and name in results):
            scores = [row["score"] for row in results[name]]
            print(f"{name}: median {np.median(scores):.1f} of {scores}")
            runs.draw_curves(axes, results[name], task.steps, name.split(" ", 1)[1])
        axes.set_title(env_id)
    panels[0].set_ylabel("return of the agent alone")
    panels[-1].legend()
    runs.save_figure(figure, "imitation")
