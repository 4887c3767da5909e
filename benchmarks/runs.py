"""What the learning benchmarks share: runs in parallel, a result file that lets them resume, and summaries."""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

RESULTS = Path(__file__).parent / "results"
IMAGES = Path(__file__).parents[1] / "docs" / "images"
# Evaluation episodes start from seeds that no training run uses.
EVALUATION_SEED = 10_000


def returns(act: Callable, env: gym.Env, episodes: int) -> list[float]:
    """``act`` maps one observation to one action."""
    totals = []
    for episode in range(episodes):
        observation, total, done = env.reset(seed=EVALUATION_SEED + episode)[0], 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, done = total + float(reward), terminated or truncated
        totals.append(total)
    return totals


def score(model, env: gym.Env, episodes: int) -> float:
    """The mean return of the model alone, acting deterministically."""
    normalizer = model.get_vec_normalize_env()

    def act(observation):
        return model.predict(
            observation if normalizer is None else normalizer.normalize_obs(observation), deterministic=True
        )[0]

    return round(float(np.mean(returns(act, env, episodes))), 1)


class Curve(BaseCallback):
    """Records ``measure(model)`` at ``points`` evenly spaced steps."""

    def __init__(self, total_timesteps: int, points: int, measure: Callable):
        super().__init__()
        self.interval, self.measure, self.values = total_timesteps // points, measure, []

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.interval * (len(self.values) + 1):
            self.values.append(self.measure(self.model))
        return True


def training_return(model, episodes: int = 100) -> float | None:
    """The mean over the latest episodes of training, exploration included."""
    latest = [episode["r"] for episode in model.ep_info_buffer][-episodes:]
    return round(float(np.mean(latest)), 1) if latest else None


def _timed(run: Callable, name: str, seed: int) -> dict:
    th.set_num_threads(1)
    start = time.process_time()
    return {"name": name, "seed": seed, **run(name, seed), "cpu_seconds": round(time.process_time() - start)}


def load(benchmark: str) -> dict[str, list[dict]]:
    """The finished runs by name, in order of seed."""
    path = RESULTS / f"{benchmark}.jsonl"
    results: dict[str, list[dict]] = {}
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    for row in sorted(rows, key=lambda row: row["seed"]):
        results.setdefault(row["name"], []).append(row)
    return results


def run_missing(benchmark: str, description: str, run: Callable, names: Iterable[str], seeds: Iterable[int]) -> dict:
    """Call ``run(name, seed)`` for what the command line selects and the result file lacks. Returns all results."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", default=[""], help="run only names that contain one of these")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count(), help="runs at a time; 0 only reports")
    arguments = parser.parse_args()
    done = {(name, row["seed"]) for name, rows in load(benchmark).items() for row in rows}
    chosen = [name for name in names if any(part in name for part in arguments.only)]
    missing = [(name, seed) for name in chosen for seed in seeds if (name, seed) not in done]
    if arguments.jobs and missing:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            for future in as_completed(pool.submit(_timed, run, *job) for job in missing):
                line = json.dumps(future.result(), separators=(",", ":"))
                with (RESULTS / f"{benchmark}.jsonl").open("a") as file:
                    file.write(line + "\n")
                print(line, flush=True)
    return load(benchmark)


def draw_curves(axes, rows: list[dict], steps: int, label: str) -> None:
    """The median over seeds, and the range from the worst to the best."""
    curves = np.array([row["curve"] for row in rows], dtype=float)
    x = np.linspace(0, steps / 1000, curves.shape[1] + 1)[1:]
    (line,) = axes.plot(x, np.median(curves, axis=0), label=label)
    axes.fill_between(x, curves.min(axis=0), curves.max(axis=0), color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xlabel("thousand steps")


def save_figure(figure, name: str) -> None:
    IMAGES.mkdir(exist_ok=True)
    figure.savefig(IMAGES / f"{name}.png", dpi=90)
