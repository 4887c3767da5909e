"""The zoo configs of `d4pg`, and SB3's TD3 and SAC for the same minutes of one core.

    python -m benchmarks.continuous             # everything that results/continuous.jsonl still lacks
    python -m benchmarks.continuous Hopper SAC  # names that contain one of these
    python -m benchmarks.continuous --jobs 0    # only the tables and the plot

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
"""

import time
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks import runs
from benchmarks.untuned import number
from sb3_ext import evaluate
from sb3_ext.study import curve, zoo_cases
from sb3_ext.study.cases import Case, Study

SEEDS, LOCOMOTION_SEEDS = range(811, 816), range(831, 836)
EPISODES = 20
LOCOMOTION = ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"]
TASKS = [*LOCOMOTION, "BipedalWalker-v3", "Pendulum-v1", "LunarLanderContinuous-v3", "InvertedPendulum-v5"]
PEERS, PEER_SECONDS, POINTS = ["TD3", "SAC"], 470, 20


def train_peer(env: str, name: str, seed: int) -> dict:
    """SB3's defaults, with `d4pg`'s warm-up: the zoo's 10,000 random steps would leave as many to learn from."""
    model = getattr(sb3, name)("MlpPolicy", env, learning_starts=3000, seed=seed, device="cpu")
    if name == "TD3":
        model.action_noise = NormalActionNoise(*np.outer([0, 0.1], np.ones(model.action_space.shape)))
    start, points = time.process_time(), []

    def goes_on(*_) -> bool:
        while len(points) < min((time.process_time() - start) * POINTS // PEER_SECONDS, POINTS):
            points.append(curve.training_return(model))
        return len(points) < POINTS

    model.learn(10**6, goes_on)
    score = float(evaluate(model, env, EPISODES, seed=zoo_cases.EVALUATION_SEED).mean())
    return {"score": score, "steps": model.num_timesteps, "curve": points}


def study() -> Study:
    seeds = {env: LOCOMOTION_SEEDS if env in LOCOMOTION else SEEDS for env in TASKS}
    cases = [zoo_cases.from_config(env, "d4pg", "zoo", seeds[env], {}, EPISODES) for env in TASKS]
    for env in LOCOMOTION:
        cases += [
            Case(env, name, "SB3", SEEDS[:1], {"seconds": PEER_SECONDS}, partial(train_peer, env, name))
            for name in PEERS
        ]
    return runs.study("continuous", cases)


def minutes(study: Study, case: Case) -> float:
    return float(np.median([result["cpu_seconds"] for result in study.finished(case).values()])) / 60


def tables(study: Study) -> list[str]:
    ours = [["Task", "Steps", "Minutes", "Median", "Seeds"], ["---", "---:", "---:", "---:", "---"]]
    peers = [["Task", *(f"SB3's {name}" for name in PEERS)], ["---", *["---:"] * len(PEERS)]]
    for case in study.cases[: len(TASKS)]:
        if scores := study.scores(case):
            steps = f"{case.settings['hyperparams']['n_timesteps'] // 1000}k"
            each = "; ".join(map(number, sorted(scores)))
            ours.append([case.env, steps, f"{minutes(study, case):.1f}", f"**{number(np.median(scores))}**", each])
    for env in LOCOMOTION:
        results = [r for case in study.cases[len(TASKS) :] if case.env == env for r in study.finished(case).values()]
        peers.append(
            [env, *(f"{number(result['score'])} after {result['steps'] // 1000}k steps" for result in results)]
        )
    return [runs.markdown(ours), runs.markdown(peers)]


def against_minutes(study: Study) -> plt.Figure:
    figure, panels = plt.subplots(1, len(LOCOMOTION), figsize=(11, 3.2), layout="constrained")
    for axes, env in zip(panels, LOCOMOTION, strict=True):
        for case in (case for case in study.cases if case.env == env and study.scores(case)):
            curves = np.array([result["curve"] for result in study.finished(case).values()], float)
            times = np.linspace(0, minutes(study, case), curves.shape[1] + 1)[1:]
            axes.plot(
                times, np.median(curves, axis=0), label=case.algo if case.algo == "d4pg" else f"SB3's {case.algo}"
            )
            axes.fill_between(times, curves.min(axis=0), curves.max(axis=0), alpha=0.15)
        axes.set(title=env, xlabel="minutes of one core")
    panels[0].set_ylabel(curve.LABEL)
    panels[0].legend()
    return figure


if __name__ == "__main__":
    print(*tables(finished := runs.train_missing(study(), __doc__)), sep="\n\n")
    against_minutes(finished).savefig(runs.IMAGES / "continuous.png", dpi=90)
