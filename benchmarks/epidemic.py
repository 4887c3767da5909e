"""The agent of `examples/epidemic_control.py`, whole and without each part of the paper's method.

python -m benchmarks.epidemic
"""

from functools import partial

import numpy as np

from benchmarks import runs
from examples import epidemic_control as example
from sb3_ext import D4PG
from sb3_ext.study.cases import Case, Study

SEEDS = range(901, 906)
# What is left out, and the longest delay in training. All are scored with the delay.
VARIANTS = {
    "the whole method": ({**example.EXPERT, **example.PARAMETER_NOISE}, example.MAX_DELAY),
    "no expert": (example.PARAMETER_NOISE, example.MAX_DELAY),
    "no parameter noise": (example.EXPERT, example.MAX_DELAY),
    "no delayed starts": ({**example.EXPERT, **example.PARAMETER_NOISE}, 0),
}


def train(variant: str, seed: int) -> dict:
    parts, delay = VARIANTS[variant]
    model = D4PG("MlpPolicy", example.make_env(delay), seed=seed, **example.SETTINGS, **parts).learn(example.STEPS)
    return {"score": example.play(lambda rows: model.predict(rows)[0])[0].sum(), "steps": example.STEPS}


def study() -> Study:
    settings = {**example.SETTINGS, "steps": example.STEPS}
    cases = [Case("Epidemic", name, "default", SEEDS, settings, partial(train, name)) for name in VARIANTS]
    return runs.study("epidemic", cases)


def table(study: Study) -> str:
    lines = ["| Policy | Median return | Seeds |", "|---|---:|---|"]
    for case in study.cases:
        scores = study.scores(case)
        lines.append(f"| {case.algo} | {np.median(scores):.1f} | {', '.join(f'{score:.1f}' for score in scores)} |")
    quota = example.best_constant_quota()
    rules = {f"the best constant quota, {quota:.2f}": example.constant_quota(quota)}
    rules |= {"the expert": example.close_infected_regions, "no control": example.no_control}
    return "\n".join(lines + [f"| {name} | {example.play(rule)[0].sum():.1f} | |" for name, rule in rules.items()])


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
