"""MinAtar Breakout for one million frames: sb3_ext beside SB3's DQN, with the same number of updates.

pip install minatar   # GPL, so no dependency of the package
python -m benchmarks.minatar_breakout
"""

from functools import partial

import gymnasium as gym
import stable_baselines3 as sb3
from minatar.gym import BaseEnv
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext
from benchmarks import runs
from sb3_ext.compare import plot
from sb3_ext.compare.curve import Curve, training_return
from sb3_ext.compare.study import Case
from sb3_ext.policies import GridCNN

FRAMES = 1_000_000
SEEDS = (101, 102, 103)
# A small convolutional network with Adam, and an update every 4 frames, since there are 4 environments.
SHARED = {
    "learning_rate": 2.5e-4,
    "buffer_size": 100_000,
    "learning_starts": 5000,
    "batch_size": 32,
    "train_freq": 1,
    "target_update_interval": 1000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
    "policy_kwargs": {"features_extractor_class": GridCNN, "net_arch": []},
}
AGENTS = {
    # No convolution, so that it runs on the fused backend.
    "sb3_ext QRDQN": (
        sb3_ext.QRDQN,
        {
            "n_quantiles": 16,
            "double_q": True,
            "dueling": "avg",
            "n_steps": 3,
            "learning_rate": "lin_1e-3",
            "batch_size": 64,
            "policy_kwargs": {"net_arch": [128, 128]},
        },
    ),
    "SB3 DQN": (sb3.DQN, {}),
}


def breakout() -> gym.Env:
    """``MinAtar/Breakout-v0``: all six actions, and sticky actions."""
    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=False), 10_000)


def run(name: str, seed: int) -> dict:
    algorithm, options = AGENTS[name]
    model = algorithm("MlpPolicy", make_vec_env(breakout, n_envs=4), seed=seed, **{**SHARED, **options})
    curve = Curve(FRAMES, 20, partial(training_return, episodes=100))
    model.learn(FRAMES, curve)
    return {"score": runs.score(model, breakout(), 100), "steps": FRAMES, "curve": curve.values}


CASES = [Case("MinAtar Breakout", name, "default", SEEDS, {}, partial(run, name)) for name in AGENTS]

if __name__ == "__main__":
    study = runs.train_missing(runs.study("minatar", CASES), __doc__)
    for case in CASES:
        training = [result["curve"][-1] for result in study.finished(case).values()]
        print(f"{case.algo}: training {training}, greedy {study.scores(case)}")
    plot.curves(study, "return of the last 100 training episodes").savefig(runs.IMAGES / "minatar.png")
