"""MinAtar Breakout for one million frames: sb3_ext beside SB3's DQN, with the same number of updates.

pip install minatar   # GPL, so no dependency of the package
python -m benchmarks.minatar_breakout
"""

import gymnasium as gym
import stable_baselines3 as sb3
from minatar.gym import BaseEnv
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext
from benchmarks import runs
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
    curve = runs.Curve(FRAMES, 20, runs.training_return)
    model.learn(FRAMES, curve)
    return {
        "training": runs.training_return(model),
        "greedy": runs.score(model, breakout(), 100),
        "curve": curve.values,
    }


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    for name, rows in runs.run_missing("minatar", __doc__, run, AGENTS, SEEDS).items():
        for key in ("training", "greedy", "cpu_seconds"):
            values = [row[key] for row in rows]
            print(f"{name}, {key}: mean {sum(values) / len(values):.1f} of {values}")
        runs.draw_curves(axes, rows, FRAMES, name)
    axes.set(title="MinAtar Breakout", ylabel="return of the last 100 training episodes")
    axes.legend()
    runs.save_figure(figure, "minatar")
