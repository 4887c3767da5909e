"""`auto` against a well-tuned rule on twelve control tasks, beside SB3's PPO given twice the CPU time.

python -m benchmarks.control           # everything that results/control.jsonl still lacks
python -m benchmarks.control Oven c51  # names that contain one of these
python -m benchmarks.control --jobs 0  # only the tables
"""

import time
from functools import partial

import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks import runs
from benchmarks.control_tasks import HELD_OUT, TUNED_ON, ControlTask
from sb3_ext import C51, D4PG, DQN, QRDQN, SAC, TD3, evaluate
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

SEEDS = range(1101, 1106)
EPISODES = 20
# The first class of each kind is the one that the manual recommends. It gets all seeds, and the others the first.
ALGORITHMS = {spaces.Discrete: (DQN, C51, QRDQN), spaces.Box: (SAC, TD3, D4PG)}
STEPS = {spaces.Discrete: 100_000, spaces.Box: 30_000}
# About twice the CPU time that the recommended class takes.
PPO_SECONDS = {spaces.Discrete: 17, spaces.Box: 62}


def score(model, task: type[ControlTask]) -> float:
    return float(evaluate(model, task(), EPISODES, seed=EVALUATION_SEED).mean())


def train(algorithm, task: type[ControlTask], steps: int, seed: int) -> dict:
    model = algorithm.auto(task(), seed=seed).learn(steps)
    return {"score": score(model, task), "steps": steps}


def train_ppo(task: type[ControlTask], seconds: float, seed: int) -> dict:
    """SB3's defaults, with the usual wrappers: `VecNormalize`, and continuous actions rescaled to [-1, 1]."""

    def make():
        if isinstance(task.action_space, spaces.Box):
            return RescaleAction(task(), np.float32(-1), np.float32(1))
        return task()

    model = sb3.PPO("MlpPolicy", VecNormalize(DummyVecEnv([make])), seed=seed, device="cpu")
    end = time.process_time() + seconds
    model.learn(10**9, lambda *_: time.process_time() < end)
    returns = evaluate(model, make(), EPISODES, seed=EVALUATION_SEED)
    return {"score": float(returns.mean()), "steps": model.num_timesteps}


def cases_of(task: type[ControlTask]) -> list[Case]:
    kind = type(task.action_space)
    cases = []
    for index, algorithm in enumerate(ALGORITHMS[kind]):
        settings = {**algorithm.registration.auto, "steps": STEPS[kind]}
        seeds = SEEDS if index == 0 else SEEDS[:1]
        run = partial(train, algorithm, task, STEPS[kind])
        cases.append(Case(task.__name__, algorithm.registration.zoo_id, "auto", seeds, settings, run))
    run = partial(train_ppo, task, PPO_SECONDS[kind])
    return [*cases, Case(task.__name__, "PPO", "SB3", SEEDS[:1], {"seconds": PPO_SECONDS[kind]}, run)]


def study() -> Study:
    return runs.study("control", [case for task in (*TUNED_ON, *HELD_OUT) for case in cases_of(task)])


def cell(study: Study, case: Case, rule_cost: float) -> str:
    """The cost as a multiple of the rule's: the median, and in brackets the worst of several seeds."""
    ratios = -np.array(study.scores(case)) / rule_cost
    if len(ratios) == 0:
        return "not run"
    if len(ratios) == 1:
        return f"{ratios[0]:,.2f}"
    return f"{np.median(ratios):,.2f} ({ratios.max():,.2f}; {len(ratios)} seeds)"


def table(study: Study, kind: type[spaces.Space]) -> str:
    names = [f"`{algorithm.__name__}.auto`" for algorithm in ALGORITHMS[kind]]
    lines = [["Task", "Held out", "Rule's cost", *names, "SB3's PPO"], ["---", "---", *["---:"] * 5]]
    for task in (*TUNED_ON, *HELD_OUT):
        if isinstance(task.action_space, kind):
            rule_cost = task().rule_cost(EPISODES, EVALUATION_SEED)
            cells = [cell(study, case, rule_cost) for case in study.cases if case.env == task.__name__]
            rounded = f"{rule_cost:,.0f}" if rule_cost >= 100 else f"{rule_cost:.3g}"
            lines.append([task.__name__, "yes" if task in HELD_OUT else "no", rounded, *cells])
    return runs.markdown(lines)


def tables(study: Study) -> list[str]:
    return [table(study, kind) for kind in ALGORITHMS]


if __name__ == "__main__":
    print(*tables(runs.train_missing(study(), __doc__)), sep="\n\n")
