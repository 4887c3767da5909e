"""The final scores of the configs in ``zoo_configs/``, and of stock SB3 on the zoo's own, trained through the zoo.

    python -m benchmarks.learning                  # everything that results/learning.jsonl still lacks
    python -m benchmarks.learning CartPole naf     # names that contain one of these
    python -m benchmarks.learning --jobs 0         # only the table and the curves

The seeds were not used in tuning. A score is the mean of 50 deterministic episodes of the final model.
"""

import argparse
import contextlib
import io
import tempfile

import gymnasium as gym
import numpy as np
from rl_zoo3.exp_manager import ExperimentManager

import sb3_ext.zoo
from benchmarks import runs

SEEDS = range(101, 106)
EPISODES = 50
DISCRETE = ["ext_dqn", "c51", "ext_qrdqn", "rainbow"]
# `dqn` and `ddpg` are stock SB3.
IDS = {
    "CartPole-v1": [*DISCRETE, "iqn", "dqn"],
    "Pendulum-v1": ["naf", "ext_ddpg", "ddpg"],
}


def run(name: str, seed: int) -> dict:
    env_id, algo = name.split()
    sb3_ext.zoo.register()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        manager = ExperimentManager(argparse.Namespace(), algo, env_id, folder, eval_freq=-1, seed=seed, verbose=0)
        model = manager.setup_experiment()[0]
        curve = runs.Curve(manager.n_timesteps, 20, runs.training_return)
        model.learn(manager.n_timesteps, [*manager.callbacks, curve])
        return {
            "steps": manager.n_timesteps,
            "score": runs.score(model, gym.make(env_id), EPISODES),
            "curve": curve.values,
        }


def table_row(name: str, rows: list[dict]) -> str:
    scores = [row["score"] for row in rows]
    resampled = np.median(np.random.default_rng(0).choice(scores, (10_000, len(scores))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    env_id, algo = name.split()
    cells = [env_id, f"`{algo}`", f"{rows[0]['steps'] // 1000}k", f"{np.median(scores):.0f}", f"{min(scores):.0f}"]
    cells += [f"{low:.0f} to {high:.0f}", len(scores), f"{np.median([row['cpu_seconds'] for row in rows]):.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    names = [f"{env_id} {algo}" for env_id, algos in IDS.items() for algo in algos]
    results = runs.run_missing("learning", __doc__, run, names, SEEDS)
    print("| Environment | Id | Steps | Median | Worst seed | 95% interval | Seeds | CPU seconds |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    figure, panels = plt.subplots(1, len(IDS), figsize=(4.6 * len(IDS), 3.4), layout="constrained")
    for axes, env_id in zip(panels, IDS, strict=True):
        for name in (name for name in names if name.startswith(env_id) and name in results):
            print(table_row(name, results[name]))
            runs.draw_curves(axes, results[name], results[name][0]["steps"], name.split()[1])
        axes.set_title(env_id)
        axes.legend()
    panels[0].set_ylabel("return of the last 100 training episodes")
    runs.save_figure(figure, "learning")
