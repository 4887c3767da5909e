"""What the learning benchmarks add to the code of `sb3-ext compare`: a command line, and where things are kept."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_ext.study import running
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

RESULTS = Path(__file__).parent / "results"
IMAGES = Path(__file__).parents[1] / "docs" / "images"


def study(benchmark: str, cases: Iterable[Case]) -> Study:
    return Study(RESULTS / f"{benchmark}.jsonl", cases)


def train_missing(study: Study, description: str) -> Study:
    """Train what the command line selects and the study lacks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", default=[""], help="run only names that contain one of these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time; 0 only reports")
    args = parser.parse_args()
    chosen = [(case, seed) for case, seed in study.missing() if any(part in str(case) for part in args.only)]
    for progress in running.train(study, chosen, args.jobs) if args.jobs else ():
        print(progress, flush=True)
    return study


def markdown(rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def mean_return(act: Callable, env: gym.Env, episodes: int) -> float:
    """``act`` maps one observation to one action. Each episode is seeded, so a teacher and its pupil start alike."""
    total = 0.0
    for episode in range(episodes):
        observation, done = env.reset(seed=EVALUATION_SEED + episode)[0], False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, done = total + float(reward), terminated or truncated
    return round(total / episodes, 1)


def score(model, env: gym.Env, episodes: int) -> float:
    """The mean return of the model alone, acting deterministically."""
    normalizer = model.get_vec_normalize_env()
    observed = normalizer.normalize_obs if normalizer else np.asarray
    return mean_return(lambda observation: model.predict(observed(observation), deterministic=True)[0], env, episodes)
