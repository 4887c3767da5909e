"""`PPO.auto`, with one setting for all tasks.

    python -m benchmarks.ppo           # everything that results/ppo.jsonl still lacks
    python -m benchmarks.ppo --jobs 0  # only the table

It needs `gymnasium[box2d,mujoco]`.
"""

import statistics
from functools import partial

import gymnasium as gym

from benchmarks import runs, tasks
from benchmarks.untuned import number
from sb3_ext import PPO, evaluate
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

SEEDS = range(1201, 1206)
# The steps, the episodes that give the score, and further arguments.
TASKS = {
    "MaskedCue-v0": (300_000, 200, {"memory": True}),
    "OddLunarLander-v3": (1_000_000, 50, {}),
    "Hopper-v5": (1_000_000, 20, {}),
    "ConnectFour-v0": (300_000, 500, {}),
    "HalfCheetah-v5": (1_000_000, 10, {}),
    "Walker2d-v5": (1_000_000, 20, {}),
}


def train(env: str, seed: int) -> dict:
    from benchmarks import on_policy_tasks, tasks  # noqa: F401  A worker's process must register them too.

    steps, n_episodes, options = TASKS[env]
    model = PPO.auto(gym.make(env), seed=seed, **options).learn(steps)
    return {"score": float(evaluate(model, env, n_episodes, seed=EVALUATION_SEED).mean()), "steps": steps}


def study() -> Study:
    cases = []
    for env, (steps, _, options) in TASKS.items():
        settings = {**PPO.registration.auto, **options, "steps": steps}
        if env == "ConnectFour-v0":
            settings |= PPO.registration.auto_by_grid["board"]
        cases.append(Case(env, "ext_ppo", "auto", SEEDS, settings, partial(train, env)))
    return runs.study("ppo", cases)


def table(study: Study) -> str:
    rows = [["Task", "Steps", "CPU minutes", "Median", "Each seed"], ["---", "---:", "---:", "---:", "---"]]
    for case in study.cases:
        results = study.finished(case).values()
        if results:
            unit = tasks.REWARD_FACTORS.get(case.env.removeprefix("Odd"), 1)
            minutes = max(result["cpu_seconds"] for result in results) / 60
            scores = sorted(result["score"] / unit for result in results)
            cells = [number(statistics.median(scores)), "; ".join(map(number, scores))]
            rows.append([case.env, f"{TASKS[case.env][0]:,}", f"{minutes:.1f}", *cells])
    return runs.markdown(rows)


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
