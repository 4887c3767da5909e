"""`learn_offline` beside the logged rule and plain cloning, on logs with no noise, a little and a lot.
And `estimate_return` beside the true returns.

    python -m benchmarks.offline            # everything that results/offline.jsonl still lacks
    python -m benchmarks.offline --jobs 0   # only the tables

The defaults were chosen on these tasks and a few others, with seeds 1 to 3.
"""

from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks import runs, tasks
from benchmarks.untuned import number
from sb3_ext import DQN, TD3
from sb3_ext.experts import batched, record
from sb3_ext.offline import estimate_return
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED


class Tank(tasks.Task):
    """Keep a level at 50 with a valve, against an outflow that drifts. A small error in the valve soon costs much."""

    observation_space = gym.spaces.Box(0, 100, (2,), np.float32)
    action_space, steps, best_constants = gym.spaces.Box(0, 10, (1,), np.float32), 100, (0.5,)

    def start(self, rng):
        self.level, self.outflow = rng.uniform([47, 4], [53, 6])

    def observe(self):
        return self.level, self.outflow

    def advance(self, action, rng):
        self.level = min(max(self.level + float(action[0]) - self.outflow + rng.normal(0, 0.2), 0), 100)
        self.outflow = 5 + 0.9 * (self.outflow - 5) + rng.normal(0, 0.3)
        return -((self.level - 50) ** 2)

    @staticmethod
    def rule(observation, gain):
        """Cautious proportional control, with the outflow fed forward."""
        return np.clip([observation[1] + gain * (50 - observation[0])], 0, 10).astype(np.float32)


TASKS = {**tasks.OWN, "Tank-v0": Tank}
SEEDS = range(701, 704)
STEPS, UPDATES, EPISODES, STEPS_FOR_TRUTH = 20_000, 10_000, 20, 200_000
HORIZONS = 5  # Of 1 / (1 - gamma) steps, that the true returns are played for.
# The chance of a random discrete action, and the Gaussian noise on a continuous one in [-1, 1].
NOISE = {"noiseless": 0.0, "slight": 0.03, "broad": 0.6}
METHODS = ["rule", "offline", "cloning"]


def noisy_rule(task, noise: float, seed: int):
    space, rng = task.action_space, np.random.default_rng(seed)

    def act(observation):
        action = task.rule(observation, *task.best_constants)
        if isinstance(space, gym.spaces.Discrete):
            return rng.integers(space.n) if rng.random() < noise else action
        return np.clip(action + rng.normal(0, noise) * (space.high - space.low) / 2, space.low, space.high)

    return batched(act)


def mean_return(act, task, episodes: int, steps: int, gamma: float = 1.0) -> float:
    """``act`` takes a batch of observations. There is no time limit but ``steps``."""
    envs, total = [task() for _ in range(episodes)], 0.0
    observations = [env.reset(seed=EVALUATION_SEED + index)[0] for index, env in enumerate(envs)]
    for step in range(steps):
        observations, rewards, *_ = zip(*map(task.step, envs, act(np.array(observations))), strict=True)
        total += gamma**step * np.mean(rewards)
    return float(total)


def train(task, noise: float, method: str, seed: int) -> dict:
    act = noisy_rule(task, noise, seed)
    logs = record(act, gym.wrappers.TimeLimit(task(), task.steps), STEPS // task.steps, seed=seed)
    algorithm = DQN if isinstance(task.action_space, gym.spaces.Discrete) else TD3
    # For cloning, so much of it that the values play no part.
    options = {"conservatism": 1e4} if method == "cloning" else {}
    model = algorithm.auto(None, action_space=task.action_space, demonstrations=logs, seed=seed, **options)

    def greedy(observations):
        return model.predict(observations, deterministic=True)[0]

    if method != "rule":
        model.learn_offline(UPDATES)
        act = greedy
    result = {"score": mean_return(act, task, EPISODES, task.steps)}
    if method != "cloning":
        horizon = round(HORIZONS / (1 - model.gamma))
        result["true"] = mean_return(act, task, STEPS_FOR_TRUTH // horizon, horizon, model.gamma)
    return result | (vars(estimate_return(model, logs)) if method == "offline" else {})


def study() -> Study:
    cases = [
        Case(
            env,
            method,
            width,
            SEEDS[:1] if method == "rule" else SEEDS,
            {"noise": noise, "steps": STEPS, "updates": UPDATES},
            partial(train, task, noise, method),
        )
        for env, task in TASKS.items()
        for width, noise in NOISE.items()
        for method in METHODS
    ]
    return runs.study("offline", cases)


def beside(value: float, interval: list[float], true: float) -> str:
    """In bold if the interval misses the truth."""
    true /= 1 - np.exp(-HORIZONS)  # For the steps that were not played.
    if np.isnan(value):
        return f"none ({number(true)})"
    text = f"{number(value)} ± {number(interval[1] - value)} ({number(true)})"
    return text if interval[0] <= true <= interval[1] else f"**{text}**"


def tables(study: Study) -> list[str]:
    def cell(case: Case) -> str:
        return f"{number(np.median(scores))} ({number(min(scores))})" if (scores := study.scores(case)) else ""

    scores = [["Task", "Logs", "Their rule", "`learn_offline`", "Cloning"], ["---", "---", *["---:"] * 3]]
    columns = [*(f"Seed {seed}" for seed in SEEDS), f"`logged`, seed {SEEDS[0]}", "Gains promised", "Not there"]
    estimates = [["Task", "Logs", *columns], ["---", "---", *["---:"] * len(columns)]]
    for first in range(0, len(study.cases), len(METHODS)):
        rule, ours, cloning = study.cases[first : first + len(METHODS)]
        logged, results = study.finished(rule).get(SEEDS[0]), list(study.finished(ours).values())
        if logged and results:
            names = [ours.env.partition("-")[0], ours.variant]
            scores.append([*names, number(logged["score"]), cell(ours), cell(cloning)])
            figures = [beside(each["estimated"], each["interval"], each["true"]) for each in results]
            figures.append(beside(results[0]["logged"], results[0]["logged_interval"], logged["true"]))
            are_there = [each["true"] > logged["true"] for each in results if each["interval"][0] > each["logged"]]
            estimates.append([*names, *figures, str(len(are_there)), str(are_there.count(False))])
    return [runs.markdown(scores), runs.markdown(estimates)]


if __name__ == "__main__":
    print(*tables(runs.train_missing(study(), __doc__)), sep="\n\n")
