"""`SAC.auto` on locomotion, beside SB3's SAC given as much time; and on small tasks, beside `D4PG.auto`.

    python -m benchmarks.sac             # everything that results/sac.jsonl still lacks
    python -m benchmarks.sac Hopper Ant  # names that contain one of these
    python -m benchmarks.sac --jobs 0    # only the tables and the plot

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
"""

import time
from functools import partial

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import stable_baselines3 as sb3

from benchmarks import runs, tasks
from benchmarks.untuned import number
from sb3_ext import D4PG, SAC, evaluate
from sb3_ext.study import curve, zoo_cases
from sb3_ext.study.cases import Case, Study

LOCOMOTION_SEEDS, SMALL_SEEDS, EPISODES, STEPS = range(1011, 1016), range(1001, 1006), 20, 100_000
# The seeds of each.
LOCOMOTION = {"Hopper-v5": 3, "Walker2d-v5": 3, "HalfCheetah-v5": 3, "Ant-v5": 5}
# The steps and the seeds.
SMALL = {
    "OddPendulum-v1": (10_000, 5),
    "MountainCarContinuous-v0": (15_000, 2),
    "LunarLanderContinuous-v3": (25_000, 2),
}
# A little over the medians of our runs, on an EPYC (Zen 5).
PEER_SECONDS = {"Hopper-v5": 240, "Walker2d-v5": 240, "HalfCheetah-v5": 240, "Ant-v5": 400}


def score(model, env: str) -> float:
    return float(evaluate(model, env, EPISODES, seed=zoo_cases.EVALUATION_SEED).mean())


def train(algorithm, env: str, steps: int, seed: int) -> dict:
    model = algorithm.auto(gym.make(f"{tasks.__name__}:{env}"), seed=seed)
    points = curve.learn(model, steps)
    return {"score": score(model, env), "steps": steps, "curve": points}


def train_peer(env: str, seconds: int, seed: int) -> dict:
    """SB3's defaults, with our warm-up: the zoo's 10,000 random steps would leave as many to learn from."""
    model = sb3.SAC("MlpPolicy", env, learning_starts=3000, seed=seed, device="cpu")
    start, points = time.process_time(), []

    def goes_on(*_) -> bool:
        while len(points) < min((time.process_time() - start) * curve.POINTS // seconds, curve.POINTS):
            points.append(curve.training_return(model))
        return len(points) < curve.POINTS

    return {"score": score(model.learn(10**6, goes_on), env), "steps": model.num_timesteps, "curve": points}


def case(algorithm, env: str, steps: int, n_seeds: int) -> Case:
    settings = {**algorithm.registration.auto, "steps": steps}
    seeds = (LOCOMOTION_SEEDS if env in LOCOMOTION else SMALL_SEEDS)[:n_seeds]
    return Case(env, algorithm.registration.zoo_id, "auto", seeds, settings, partial(train, algorithm, env, steps))


def study() -> Study:
    cases = [case(SAC, env, STEPS, n_seeds) for env, n_seeds in LOCOMOTION.items()]
    cases += [case(algorithm, env, *size) for env, size in SMALL.items() for algorithm in (SAC, D4PG)]
    for env, seconds in PEER_SECONDS.items():
        cases.append(Case(env, "SAC", "SB3", [811], {"seconds": seconds}, partial(train_peer, env, seconds)))
    return runs.study("sac", cases)


def minutes(study: Study, case: Case) -> list[float]:
    return [result["cpu_seconds"] / 60 for result in study.finished(case).values()]


def tables(study: Study) -> list[str]:
    cases = {(case.env, case.algo): case for case in study.cases}
    large = [["Task", "Minutes", "Median", "Seeds", "SB3's SAC"], ["---", "---:", "---:", "---", "---:"]]
    for env in LOCOMOTION:
        if scores := study.scores(own := cases[env, "ext_sac"]):
            peers = study.finished(cases[env, "SAC"]).values() if (env, "SAC") in cases else ()
            peer = "".join(f"{number(result['score'])} after {result['steps'] // 1000}k steps" for result in peers)
            each = "; ".join(map(number, sorted(scores)))
            large.append([env, f"{max(minutes(study, own)):.1f}", f"**{number(np.median(scores))}**", each, peer])

    def cell(case: Case) -> str:
        scores = np.array(study.scores(case)) / tasks.REWARD_FACTORS.get(case.env.removeprefix("Odd"), 1)
        return f"{number(np.median(scores))} ({number(scores.min())})" if len(scores) else ""

    small = [["Task", "Steps", "Seeds", "`SAC.auto`", "`D4PG.auto`"], ["---", *["---:"] * 4]]
    for env, (steps, _) in SMALL.items():
        pair = cases[env, "ext_sac"], cases[env, "d4pg"]
        n_seeds = min(len(study.scores(each)) for each in pair)
        small.append([env.removeprefix("Odd").partition("-")[0], f"{steps // 1000}k", str(n_seeds), *map(cell, pair)])
    return [runs.markdown(large), runs.markdown(small)]


def against_minutes(study: Study) -> plt.Figure:
    figure, panels = plt.subplots(1, 4, figsize=(12, 3), layout="constrained")
    for axes, env in zip(panels, LOCOMOTION, strict=False):
        for each in (case for case in study.cases if case.env == env and study.scores(case)):
            curves = np.array([result["curve"] for result in study.finished(each).values()], float)
            times = np.linspace(0, np.median(minutes(study, each)), curves.shape[1] + 1)[1:]
            axes.plot(times, np.median(curves, axis=0), label="SB3's SAC" if each.variant == "SB3" else "SAC.auto")
            axes.fill_between(times, curves.min(axis=0), curves.max(axis=0), alpha=0.15)
        axes.set(title=env, xlabel="minutes of one core")
    panels[0].set_ylabel(curve.LABEL, fontsize="small")
    panels[0].legend()
    return figure


if __name__ == "__main__":
    print(*tables(finished := runs.train_missing(study(), __doc__)), sep="\n\n")
    against_minutes(finished).savefig(runs.IMAGES / "sac.png", dpi=90)
