"""`auto(env, memory=True)` where state is hidden: beside stacked frames, and RecurrentPPO given as much time.

python -m benchmarks.memory            # everything that results/memory.jsonl still lacks
python -m benchmarks.memory --jobs 0   # only the table
"""

import time
from functools import partial

import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize
from torch import nn

from benchmarks import runs
from benchmarks.untuned import number
from sb3_ext import DQN, SAC, evaluate
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

SEEDS, EPISODES, FRAMES = range(1101, 1104), 100, 4
# The class, the steps, and RecurrentPPO's seconds, which are about as many as our runs take, or more.
TASKS = {
    "CartPoleNoVelocity-v1": (DQN, 60_000, 32),
    "PendulumNoVelocity-v1": (SAC, 20_000, 49),
    "Cue-v0": (DQN, 50_000, 13),
    "Supply-v0": (DQN, 50_000, 19),
}
# After the zoo's entries without velocities: Pendulum's, and for the others CartPole's.
DISCRETE = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
CONTINUOUS = {"n_envs": 4, "n_steps": 1024, "gamma": 0.9, "use_sde": True, "sde_sample_freq": 4}


def make(env: str, frames: int = 1, n_envs: int = 1) -> VecEnv:
    envs = make_vec_env(f"benchmarks.hidden_tasks:{env}", n_envs)  # A worker's process has not registered the tasks.
    return envs if frames == 1 else VecFrameStack(envs, frames)


def train(algorithm, env: str, steps: int, frames: int, memory: bool, seed: int) -> dict:
    model = algorithm.auto(make(env, frames), memory=memory, seed=seed).learn(steps)
    return {"score": float(evaluate(model, make(env, frames), EPISODES, seed=EVALUATION_SEED).mean()), "steps": steps}


def train_recurrent(env: str, seed: int, seconds: int, n_envs: int, **settings) -> dict:
    network = {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": nn.ReLU, "ortho_init": False}
    normalized = VecNormalize(make(env, n_envs=n_envs), gamma=settings["gamma"])
    model = RecurrentPPO("MlpLstmPolicy", normalized, 1e-3, policy_kwargs=network, seed=seed, device="cpu", **settings)
    end = time.process_time() + seconds
    model.learn(10**7, lambda *_: time.process_time() < end)
    score = evaluate(model, make(env), EPISODES, seed=EVALUATION_SEED).mean()
    return {"score": float(score), "steps": model.num_timesteps}


def study() -> Study:
    def case(env, variant, seeds, algorithm, steps, frames=1, memory=False) -> Case:
        settings = {**algorithm.registration.auto, "steps": steps, "frames": frames, "memory": memory}
        run = partial(train, algorithm, env, steps, frames, memory)
        return Case(env, algorithm.registration.zoo_id, variant, seeds, settings, run)

    cases = [case("SupplyShown-v0", "shown", SEEDS, *TASKS["Supply-v0"][:2])]
    for env, (algorithm, steps, seconds) in TASKS.items():
        peer = (CONTINUOUS if algorithm is SAC else DISCRETE) | {"seconds": seconds}
        cases += [
            case(env, "memory", SEEDS, algorithm, steps, memory=True),
            case(env, "frames", SEEDS[:1], algorithm, steps, frames=FRAMES),
            Case(env, "ppo_lstm", "", SEEDS, peer, partial(train_recurrent, env, **peer)),
        ]
    return runs.study("memory", cases)


def table(study: Study) -> str:
    def cell(case: Case) -> str:
        scores = study.scores(case)
        return number(scores[0]) if len(scores) == 1 else f"{number(np.median(scores))} ({number(min(scores))})"

    rows = [["Task", "Steps", "`memory=True`", f"{FRAMES} frames", "RecurrentPPO"], ["---", *["---:"] * 4]]
    for env, (_, steps, _) in TASKS.items():
        *own, peer = (case for case in study.cases if case.env == env)
        reached = np.median([result["steps"] for result in study.finished(peer).values()]) / 1000
        rows.append([env.partition("-")[0], f"{steps // 1000}k", *map(cell, own), f"{cell(peer)} after {reached:.0f}k"])
    return runs.markdown([*rows, ["Supply, with its orders shown and no memory", "50k", cell(study.cases[0]), "", ""]])


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
