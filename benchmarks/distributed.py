"""Steps per second with an environment that waits 5 ms per step: Ray actors beside SubprocVecEnv.

    python benchmarks/distributed.py         # every case; writes results/distributed.json
    python benchmarks/distributed.py uneven  # some cases

Both train the same DQN at the same ratio of updates to steps. The clock starts a second after every process has
delivered a step. Nothing else should be running.
"""

import argparse
import json
import multiprocessing
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext import DQN, distributed

RESULTS = Path(__file__).parent / "results" / "distributed.json"
SETTLE_SECONDS, MEASURE_SECONDS = 1.0, 5.0
ENDLESS = 10**7

# SB3's DQN defaults, and a learner that needs far longer for each step.
LIGHT = {"steps_per_update": 4}
HEAVY = {"steps_per_update": 1, "batch_size": 128, "policy_kwargs": {"net_arch": [256, 256]}}
# Whether step times vary, the learner, and the numbers of actors and of subprocesses.
CASES = {
    "even": (False, LIGHT, [1, 8, 16], [1, 8]),
    "uneven": (True, LIGHT, [8], [8]),
    "heavy": (False, HEAVY, [2, 4, 8], [8]),
}


class Waiting(gym.Wrapper):
    """CartPole after a wait of 5 ms. If uneven, that is the mean: 41 ms at one step in ten, and 1 ms at the others."""

    def __init__(self, uneven: bool):
        super().__init__(gym.make("CartPole-v1"))
        self.uneven, self.random = uneven, random.Random()

    def step(self, action: Any) -> Any:
        time.sleep((0.041 if self.random.random() < 0.1 else 0.001) if self.uneven else 0.005)
        return super().step(action)


class Stopwatch(BaseCallback):
    def __init__(self, n_sources: int):
        super().__init__()
        self.missing, self.created = set(range(n_sources)), time.perf_counter()
        self.ready = 0.0
        self.start: tuple[float, float, int] | None = None
        self.result: dict[str, float] = {}

    def _on_step(self) -> bool:
        now = time.perf_counter()
        if self.missing:
            self.missing.discard(self.locals.get("worker", 0))
            self.ready = now
        elif self.start is None:
            if now > self.ready + SETTLE_SECONDS:
                self.start = now, time.process_time(), self.num_timesteps
        elif (elapsed := now - self.start[0]) > MEASURE_SECONDS:
            self.result = {
                "steps_per_second": round((self.num_timesteps - self.start[2]) / elapsed),
                "learner_cpu_share": round((time.process_time() - self.start[1]) / elapsed, 2),
                "start_up_seconds": round(self.ready - self.created, 1),
            }
        return not self.result


def dqn(env: Any, n_envs: int, steps_per_update: int, **options: Any) -> DQN:
    ratio = {"train_freq": max(steps_per_update // n_envs, 1), "gradient_steps": max(n_envs // steps_per_update, 1)}
    # Epsilon is low from the start, so that nearly every action costs a forward pass.
    return DQN("MlpPolicy", env, prioritized=True, exploration_initial_eps=0.05, seed=0, **ratio, **options)


def with_actors(n: int, uneven: bool, learner: dict[str, Any]) -> dict[str, float]:
    model, watch = dqn(Waiting(uneven), 1, **learner), Stopwatch(n)
    distributed.learn(model, partial(Waiting, uneven), ENDLESS, n, callback=watch)
    return watch.result


def with_subprocesses(n: int, uneven: bool, learner: dict[str, Any]) -> dict[str, float]:
    env, watch = SubprocVecEnv([partial(Waiting, uneven)] * n), Stopwatch(1)
    dqn(env, n, **learner).learn(ENDLESS, watch)
    env.close()
    return {name: value for name, value in watch.result.items() if name != "start_up_seconds"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    th.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["sb3_ext"])  # Or each subprocess would import torch anew.
    DQN("MlpPolicy", "CartPole-v1", prioritized=True).learn(200)  # Compiles the kernels.
    for case in parser.parse_args().cases:
        uneven, learner, actors, subprocesses = CASES[case]
        rows = {}
        for name, run, counts in (("actors", with_actors, actors), ("subprocesses", with_subprocesses, subprocesses)):
            for n in counts:
                rows[f"{n} {name}"] = run(n, uneven, learner)
                print(case, n, name, rows[f"{n} {name}"], flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps({**results, case: rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
