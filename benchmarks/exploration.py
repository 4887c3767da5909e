"""Parameter noise against action noise where rewards are sparse: the share of seeds that solve the task.

python -m benchmarks.exploration
"""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from benchmarks import runs
from sb3_ext import DDPG, DQN
from sb3_ext.study import plot
from sb3_ext.study.cases import Case
from sb3_ext.study.curve import Curve

SEEDS = range(101, 106)
CHAIN_LENGTH = 40


class Chain(gym.Env):
    """The chain of Osband et al. (2016). The left end pays 0.001 a step and the right end 1; the best return is 10.

    An episode starts in the second state and lasts ``length + 7`` steps.
    The observation has a 1 for each state up to the current one.
    """

    def __init__(self, length: int = CHAIN_LENGTH):
        self.length = length
        self.observation_space = gym.spaces.Box(0, 1, (length,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def _observation(self) -> np.ndarray:
        return (np.arange(self.length) <= self.state).astype(np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = 1, 0
        return self._observation(), {}

    def step(self, action):
        self.state, self.steps = min(max(self.state + (1 if action else -1), 0), self.length - 1), self.steps + 1
        reward = 1.0 if self.state == self.length - 1 else 0.001 if self.state == 0 else 0.0
        return self._observation(), reward, False, self.steps == self.length + 7, {}


CHAIN = {"learning_rate": 1e-3, "train_freq": 4, "target_update_interval": 100, "exploration_fraction": 0.5}
CAR = {"batch_size": 64, "train_freq": 2, "policy_kwargs": {"net_arch": [64, 64]}}
# For each task: the algorithm, the environment, the steps, the return that counts as solved, and the explorations.
# All have layer normalisation, so that only the exploration differs.
TASKS = {
    "Chain": (
        DQN,
        Chain,
        30_000,
        9.9,
        {"epsilon-greedy": CHAIN, "parameter noise": {**CHAIN, "param_noise": True}},
    ),
    "MountainCarContinuous-v0": (
        DDPG,
        lambda: gym.make("MountainCarContinuous-v0"),
        40_000,
        85,
        {
            "Gaussian noise": {**CAR, "action_noise_std": 0.5},
            "Ornstein-Uhlenbeck noise": {
                **CAR,
                "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5)),
            },
            "parameter noise": {**CAR, "param_noise": True, "param_noise_distance": 0.5},
        },
    ),
}


def run(task: str, exploration: str, seed: int) -> dict:
    algorithm, make, steps, _, explorations = TASKS[task]
    model, env = algorithm("MlpPolicy", make(), seed=seed, layer_norm=True, **explorations[exploration]), make()
    curve = Curve(steps, 10, lambda model: runs.score(model, env, 1))
    return {"score": runs.score(model.learn(steps, curve), env, 10), "steps": steps, "curve": curve.values}


CASES = [
    Case(task, algorithm.__name__, name, SEEDS, {"exploration": name}, partial(run, task, name))
    for task, (algorithm, *_, explorations) in TASKS.items()
    for name in explorations
]

if __name__ == "__main__":
    study = runs.train_missing(runs.study("exploration", CASES), __doc__)
    for case in CASES:
        scores, solved = study.scores(case), TASKS[case.env][3]
        print(f"{case}: {sum(score >= solved for score in scores)} of {len(scores)} solve it; {scores}")
    plot.curves(study, "greedy return").savefig(runs.IMAGES / "exploration.png")
