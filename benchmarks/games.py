"""`auto` on boards and on Atari's frames, with eight environments and no other argument than the seed.

pip install ale-py minatar   # MinAtar is GPL, so it is no dependency of the package
python -m benchmarks.games           # everything that results/games.jsonl still lacks
python -m benchmarks.games Pong      # names that contain one of these
python -m benchmarks.games --jobs 0  # only the tables
"""

import statistics
import time
from functools import partial
from typing import NamedTuple

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import on_policy_tasks, runs
from benchmarks.untuned import number
from sb3_ext import C51, DQN, PPO, QRDQN, Rainbow, evaluate
from sb3_ext.study.cases import Case, Result, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

N_ENVS = 8
SEEDS = (1301, 1302, 1303)
# These had a say in the settings. The others are held out.
TUNED_ON = (
    "MinAtar Asterix",
    "MinAtar Breakout",
    "MinAtar Space Invaders",
    "Connect Four",
    "Pong",
    "Boxing",
    "Breakout",
)


class Entry(NamedTuple):
    """A row of a table."""

    game: str
    steps: int
    n_seeds: int
    algorithm: type = DQN
    has_sticky_actions: bool = False  # For Atari. MinAtar always has them.


MINATAR = [f"MinAtar {name}" for name in ("Asterix", "Breakout", "Space Invaders", "Freeway", "Seaquest")]
BOARDS = [
    *(Entry(game, 200_000, 3) for game in MINATAR),
    *(Entry(game, 1_000_000, 1) for game in MINATAR),
    Entry("Connect Four", 400_000, 3),
]
ATARI = [
    Entry("Pong", 250_000, 3),
    Entry("Pong", 250_000, 1, has_sticky_actions=True),
    *(Entry("Pong", 250_000, 1, algorithm) for algorithm in (C51, QRDQN, Rainbow, PPO)),
    *(Entry(game, 400_000, 3) for game in ("Boxing", "Breakout")),
    *(Entry(game, 400_000, 1) for game in ("Freeway", "Qbert", "SpaceInvaders")),
]


def make_minatar(name: str) -> gym.Env:
    """As ``MinAtar/Breakout-v0`` and the like: all six actions, and sticky actions."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(name.lower().replace(" ", "_"), use_minimal_action_set=False), 10_000)


def make_envs(entry: Entry, is_for_scoring: bool = False):
    """Make the vector environment.

    As is usual on Atari, training sees clipped rewards, and an episode that ends with each life. The score has neither.
    """
    game = entry.game
    if game in MINATAR:
        return make_vec_env(partial(make_minatar, game.removeprefix("MinAtar ")), N_ENVS)
    if game == "Connect Four":
        return make_vec_env(on_policy_tasks.ConnectFour, N_ENVS)
    return gym.make_vec(
        f"ale_py:ALE/{game}-v5",
        N_ENVS,
        repeat_action_probability=0.25 if entry.has_sticky_actions else 0.0,
        reward_clipping=not is_for_scoring,
        life_loss_info=not is_for_scoring,
        num_threads=1,
    )


def n_episodes(game: str) -> int:
    if game == "Connect Four":
        return 1000
    return 48 if game in MINATAR else 8


def train(entry: Entry, seed: int) -> Result:
    model = entry.algorithm.auto(make_envs(entry), seed=seed)
    start = time.process_time()
    model.learn(entry.steps)
    seconds = round(time.process_time() - start)
    returns = evaluate(model, make_envs(entry, is_for_scoring=True), n_episodes(entry.game), seed=EVALUATION_SEED)
    return {"score": float(returns.mean()), "steps": entry.steps, "training_seconds": seconds}


def case(entry: Entry) -> Case:
    registration = entry.algorithm.registration
    kind = "board" if entry in BOARDS else "frames"
    settings = {**registration.auto, **registration.auto_by_grid[kind], "steps": entry.steps}
    variant = f"{entry.steps // 1000}k"
    if entry.has_sticky_actions:
        variant += " sticky"
        settings["sticky_actions"] = True
    return Case(entry.game, registration.zoo_id, variant, SEEDS[: entry.n_seeds], settings, partial(train, entry))


def study() -> Study:
    return runs.study("games", map(case, [*BOARDS, *ATARI]))


def table(study: Study, entries: list[Entry]) -> str:
    rows = [["Game", "Held out", "Class", "Steps", "CPU minutes", "Median", "Each seed"]]
    rows.append(["---", "---", "---", "---:", "---:", "---:", "---"])
    for entry in entries:
        results = study.finished(case(entry)).values()
        if results:
            scores = sorted(result["score"] for result in results)
            minutes = statistics.median(result["training_seconds"] for result in results) / 60
            is_held_out = "no" if entry.game in TUNED_ON else "yes"
            name = f"{entry.game}, sticky actions" if entry.has_sticky_actions else entry.game
            described = [name, is_held_out, f"`{entry.algorithm.__name__}`", f"{entry.steps:,}", f"{minutes:.1f}"]
            rows.append([*described, f"**{number(statistics.median(scores))}**", "; ".join(map(number, scores))])
    return runs.markdown(rows)


def tables(study: Study) -> list[str]:
    return [table(study, BOARDS), table(study, ATARI)]


if __name__ == "__main__":
    print(*tables(runs.train_missing(study(), __doc__)), sep="\n\n")
