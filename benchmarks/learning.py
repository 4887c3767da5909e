"""The final scores of the configs in ``zoo_configs/``, and of stock SB3 on the zoo's own, trained through the zoo.

    python -m benchmarks.learning                  # everything that results/learning.jsonl still lacks
    python -m benchmarks.learning CartPole naf     # names that contain one of these
    python -m benchmarks.learning --jobs 0         # only the table and the curves

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
A score is the mean of 50 deterministic episodes of the final model.
"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
from rl_zoo3.exp_manager import ExperimentManager

import sb3_ext.zoo
from benchmarks import runs

SEEDS = range(201, 206)
EPISODES = 50
CURVE_EPISODES = 10
DISCRETE = ["ext_dqn", "c51", "ext_qrdqn", "rainbow"]
CONTINUOUS = ["naf", "ext_ddpg"]
# `dqn` and `ddpg` are stock SB3.
IDS = {
    "CartPole-v1": [*DISCRETE, "iqn", "ext_a2c", "dqn"],
    "Acrobot-v1": DISCRETE,
    "MountainCar-v0": DISCRETE,
    "LunarLander-v3": [*DISCRETE, "dqn"],
    "Pendulum-v1": [*CONTINUOUS, "ddpg"],
    "MountainCarContinuous-v0": CONTINUOUS,
    "LunarLanderContinuous-v3": CONTINUOUS,
    "InvertedPendulum-v5": CONTINUOUS,
    "Reacher-v5": CONTINUOUS,
}
NAMES = [f"{env_id} {algo}" for env_id, algos in IDS.items() for algo in algos]
# A poor score on SEEDS sent these back to tuning, so they also run on seeds that had no say in that.
RETUNED = ["CartPole-v1 ext_dqn", "Acrobot-v1 ext_qrdqn", "LunarLander-v3 rainbow", "MountainCarContinuous-v0 ext_ddpg"]
FRESH_SEEDS = range(206, 211)


def run(name: str, seed: int) -> dict:
    env_id, algo = name.split()
    sb3_ext.zoo.register()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        manager = ExperimentManager(argparse.Namespace(), algo, env_id, folder, eval_freq=-1, seed=seed, verbose=0)
        model = manager.setup_experiment()[0]
        curve = runs.Curve(manager.n_timesteps, 20, partial(runs.training_return, episodes=CURVE_EPISODES))
        start = time.perf_counter()
        model.learn(manager.n_timesteps, [*manager.callbacks, curve])
        return {
            "steps": manager.n_timesteps,
            "wall_seconds": round(time.perf_counter() - start),
            "score": runs.score(model, gym.make(env_id), EPISODES),
            "curve": curve.values,
        }


def table_row(name: str, rows: list[dict]) -> str:
    scores = [row["score"] for row in rows]
    resampled = np.median(np.random.default_rng(0).choice(scores, (10_000, len(scores))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    env_id, algo = name.split()
    cells = [env_id, f"`{algo}`", f"{rows[0]['steps'] // 1000}k", f"{np.median(scores):.1f}", f"{min(scores):.1f}"]
    cells += [f"{low:.1f} to {high:.1f}", len(scores), f"{np.median([row['wall_seconds'] for row in rows]):.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def report(results: dict[str, list[dict]]) -> None:
    import matplotlib.pyplot as plt

    print("| Environment | Id | Steps | Median | Worst seed | 95% interval | Seeds | Wall seconds |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    figure, panels = plt.subplots(math.ceil(len(IDS) / 3), 3, figsize=(13, 10), layout="constrained", squeeze=False)
    for axes, (env_id, algos) in zip(panels.flat, IDS.items(), strict=False):
        for algo in algos:
            if rows := results.get(f"{env_id} {algo}"):
                print(table_row(f"{env_id} {algo}", rows))
                runs.draw_curves(axes, rows, rows[0]["steps"], algo)
        axes.set_title(env_id)
        axes.legend()
    for axes in panels.flat[len(IDS) :]:
        axes.remove()
    figure.supylabel(f"return of the last {CURVE_EPISODES} training episodes")
    runs.save_figure(figure, "learning")


if __name__ == "__main__":
    runs.run_missing("learning", __doc__, run, NAMES, SEEDS)
    report(runs.run_missing("learning", __doc__, run, RETUNED, FRESH_SEEDS))
