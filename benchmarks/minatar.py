"""MinAtar's five games for one million frames, with `QRDQN.auto` and one update for every 16 frames.

pip install minatar   # GPL, so no dependency of the package
python -m benchmarks.minatar
"""

from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext
from benchmarks import runs
from sb3_ext.study import plot
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.curve import Curve, training_return
from sb3_ext.study.zoo_cases import EVALUATION_SEED

FRAMES, EPISODES, N_ENVS = 1_000_000, 48, 16
SEEDS = (111,)
# Rainbow's means after 10M frames, read off published plots.
PUBLISHED = {"asterix": 42, "breakout": 11, "freeway": 57, "seaquest": 10, "space_invaders": 92}
CHANGES = {"train_freq": 1, "gradient_steps": 1}  # A quarter of the updates of `auto`.


def make_env(game: str) -> gym.Env:
    """As ``MinAtar/Breakout-v0`` and the like: all six actions, and sticky actions."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=False), 10_000)


def train(game: str, seed: int) -> dict:
    envs = partial(make_vec_env, partial(make_env, game), N_ENVS)
    model = sb3_ext.QRDQN.auto(envs(), seed=seed, **CHANGES)
    model.learn(FRAMES, curve := Curve(FRAMES, 20, partial(training_return, episodes=100)))
    score = sb3_ext.evaluate(model, envs(), EPISODES, seed=EVALUATION_SEED).mean()
    return {"score": float(score), "steps": FRAMES, "curve": curve.values}


def study() -> Study:
    settings = {**sb3_ext.QRDQN.registration.auto, **CHANGES}
    del settings["recency"]  # `auto` does not use it on a board.
    cases = [Case(game, "ext_qrdqn", "auto", SEEDS, settings, partial(train, game)) for game in PUBLISHED]
    return runs.study("minatar", cases)


def table(study: Study) -> str:
    rows = [["Game", "Score", "Minutes", "Rainbow at 10M frames"], ["---", *["---:"] * 3]]
    for case in study.cases:
        score, seconds = np.mean([(run["score"], run["cpu_seconds"]) for run in study.finished(case).values()], axis=0)
        rows.append(
            [case.env.replace("_", " ").title(), f"{score:.1f}", f"{seconds / 60:.1f}", str(PUBLISHED[case.env])]
        )
    return runs.markdown(rows)


if __name__ == "__main__":
    print(table(finished := runs.train_missing(study(), __doc__)))
    plot.curves(finished, "return of the last 100 training episodes").savefig(runs.IMAGES / "minatar.png")
