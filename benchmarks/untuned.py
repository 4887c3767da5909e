"""`auto`, through the zoo's `default` entries, beside SB3's defaults: on tasks in odd units, and in their own.

    python -m benchmarks.untuned              # everything that results/untuned.jsonl still lacks
    python -m benchmarks.untuned Stock naf    # names that contain one of these
    python -m benchmarks.untuned --jobs 0     # only the tables

It needs the `zoo` extra and `gymnasium[box2d]`.
"""

from pathlib import Path

import numpy as np

from benchmarks import runs, tasks
from sb3_ext.study import tables, zoo_cases
from sb3_ext.study.cases import Case, Study

SEEDS = range(601, 606)
# More where reward is rare.
OTHER_SEEDS = {("OddAcrobot-v1", "rainbow"): range(601, 611)}
EPISODES = 20
DISCRETE, CONTINUOUS = ["ext_dqn", "c51", "ext_qrdqn", "rainbow", "dqn"], ["naf", "ext_ddpg", "ddpg"]
# The steps, the score to reach if there is no rule, and the ids. The last is SB3's.
TASKS = {
    "OddCartPole-v1": (50_000, 475, DISCRETE),
    "OddAcrobot-v1": (100_000, -90, DISCRETE),
    "OddLunarLander-v3": (200_000, 200, DISCRETE),
    "Stock-v0": (50_000, None, DISCRETE),
    "Queue-v0": (50_000, None, DISCRETE),
    "OddPendulum-v1": (20_000, -200, CONTINUOUS),
    "Thermostat-v0": (15_000, None, CONTINUOUS),
    "Battery-v0": (15_000, None, CONTINUOUS),
}
SB3_DEFAULTS = str(Path(__file__).with_name("sb3_defaults.yml"))
NEEDLESS = {
    "30 noise entries": {"env_wrapper": [{"benchmarks.hidden_tasks.Cluttered": {"size": 30}}]},
    "`memory=True`": {"memory": True},
}
WITH_NEEDLESS = ("ext_ddpg",)


def case(env: str, algo: str, variant: str, config: str | None = None, **changes) -> Case:
    changes["n_timesteps"] = TASKS[env][0]
    seeds = OTHER_SEEDS.get((env, algo), SEEDS)
    if algo in ("c51", "ext_qrdqn") or variant in NEEDLESS:
        seeds = SEEDS[:1]
    return zoo_cases.from_config(env, algo, variant, seeds, changes, EPISODES, config, [tasks.__name__])


def study() -> Study:
    cases = []
    for env, (*_, (*ours, stock)) in TASKS.items():
        cases += [case(env, algo, "auto") for algo in ours]
        cases += [
            case(env, algo, name, **more) for algo in ours if algo in WITH_NEEDLESS for name, more in NEEDLESS.items()
        ]
        cases += [
            case(env, stock, "SB3", SB3_DEFAULTS),
            case(env, stock, "SB3, normalised", SB3_DEFAULTS, normalize=True),
        ]
    return runs.study("untuned", cases)


def cell(study: Study, case: Case) -> str:
    """The median and the worst seed. Odd rewards are given in the task's usual units."""
    scores = np.array(study.scores(case)) / tasks.REWARD_FACTORS.get(case.env.removeprefix("Odd"), 1)
    if not len(scores):
        return ""
    seeds = f", {len(scores)} seeds" * (len(scores) != len(SEEDS))
    return f"{number(np.median(scores))} ({'one seed' if len(scores) == 1 else number(scores.min()) + seeds})"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else tables.number(value)


def table(study: Study, ids: list[str]) -> str:
    names = [f"`{algo}`" for algo in ids[:-1]] + [f"SB3's `{ids[-1]}`", "with `VecNormalize`"]
    lines = [["Task", "Steps", "Target or rule", *names], ["---", *["---:"] * (len(names) + 2)]]
    for env, (steps, target, algos) in TASKS.items():
        if algos == ids:
            bar = tasks.rule_score(env, EPISODES, zoo_cases.EVALUATION_SEED) if target is None else target
            cells = [cell(study, case) for case in study.cases if case.env == env and case.variant not in NEEDLESS]
            lines.append([env.removeprefix("Odd").partition("-")[0], f"{steps // 1000}k", number(bar), *cells])
    return runs.markdown(lines)


def needless_table(study: Study) -> str:
    """Medians over the same seeds, and the share of the score that is kept."""
    lines = [["Task", "As it is", *NEEDLESS], ["---", *["---:"] * 3]]
    for env in (env for env, (*_, algos) in TASKS.items() if algos == CONTINUOUS):
        plain, *others = (case for case in study.cases if case.env == env and case.algo in WITH_NEEDLESS)
        before = np.median([study.finished(plain)[seed]["score"] for seed in others[0].seeds])
        unit, medians = tasks.REWARD_FACTORS.get(env.removeprefix("Odd"), 1), map(np.median, map(study.scores, others))
        cells = [f"{number(after / unit)} ({1 + (after - before) / abs(before):.0%})" for after in medians]
        lines.append([env.removeprefix("Odd").partition("-")[0], number(before / unit), *cells])
    return runs.markdown(lines)


if __name__ == "__main__":
    finished = runs.train_missing(study(), __doc__)
    print(table(finished, DISCRETE), table(finished, CONTINUOUS), needless_table(finished), sep="\n\n")
