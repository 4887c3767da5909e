"""The README's picture: the same PPO program under both imports, with its return against the seconds that it takes.

python -m benchmarks.one_import

Nothing else should be running.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

import sb3_ext
from benchmarks import runs

STEPS = 50_000
EPISODES = 20  # Each point is the mean of this many of the latest.


def curve(algorithm: type) -> np.ndarray:
    """Train, and give the seconds and the return after every thousand steps."""
    algorithm("MlpPolicy", "CartPole-v1", n_steps=64).learn(64)  # Loads the compiled kernels.
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    points = []

    def note(*_) -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        points.append((time.perf_counter() - start, np.mean(returns[-EPISODES:])))
        return True

    start = time.perf_counter()
    model.learn(STEPS, EveryNTimesteps(1000, ConvertCallback(note)))
    return np.array(points)


if __name__ == "__main__":
    th.set_num_threads(1)
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    for package, colour in ((sb3_ext, "C0"), (sb3, "gray")):
        seconds, returns = curve(package.PPO).T
        label = f"from {package.__name__} import PPO: {seconds[-1]:.0f} seconds"
        axes.plot(seconds, returns, color=colour, label=label)
        print(label)
    axes.set(xlabel=f"seconds of one core, for {STEPS:,} steps", ylabel="return on CartPole", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(runs.IMAGES / "one_import.png", dpi=100)
