"""Returns on CartPole-v1 of A2C, A3C, and DQN with two actors.

    python benchmarks/actor_critic.py                # every case; writes results/actor_critic.json
    python benchmarks/actor_critic.py a3c --seeds 0  # some cases and seeds

A2C has a constant learning rate and up to 500,000 steps. It is checked every 10,000 steps, and stops after two checks
in a row at 475 or more. The others have schedules, and run to their end. Each score is then the mean of 20 new
episodes with deterministic actions.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import A2C, A3C, DQN, distributed

RESULTS = Path(__file__).parent / "results" / "actor_critic.json"
ENV = "CartPole-v1"


def score(model: BaseAlgorithm, episodes: int, seed: int) -> float:
    return float(evaluate_policy(model, make_vec_env(ENV, episodes, seed), episodes)[0])


class StopOnceItHolds(BaseCallback):
    streak = 0

    def _on_step(self) -> bool:
        if self.num_timesteps % 10_000 == 0:
            self.streak = self.streak + 1 if score(self.model, 10, self.num_timesteps) >= 475 else 0
        return self.streak < 2


def a2c(seed: int, **options: float) -> BaseAlgorithm:
    return A2C("MlpPolicy", make_vec_env(ENV, 8), seed=seed, **options).learn(500_000, StopOnceItHolds())


def a3c(seed: int) -> BaseAlgorithm:
    # Another model trains first, on two threads: a forked worker would hang after that.
    th.set_num_threads(2)
    A2C("MlpPolicy", ENV, n_steps=200, policy_kwargs={"net_arch": [512, 512]}).learn(400)
    th.set_num_threads(1)
    return A3C("MlpPolicy", ENV, seed=seed).learn(60_000)


def dqn_with_actors(seed: int) -> BaseAlgorithm:
    options = {"double_q": True, "prioritized": True, "n_steps": 3, "target_update_interval": 250, "batch_size": 64}
    model = DQN("MlpPolicy", ENV, "lin_0.002", train_freq=2, seed=seed, **options)
    return distributed.learn(model, partial(gym.make, ENV), 50_000, n_workers=2)


CASES = {"a2c": a2c, "a2c_epsilon": partial(a2c, exploration_eps=0.3), "a3c": a3c, "dqn_with_actors": dqn_with_actors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    th.set_num_threads(1)
    for case in args.cases:
        for seed in args.seeds:
            model = CASES[case](seed)
            result = {"steps": model.num_timesteps, "score": score(model, 20, 1_000_000)}
            print(case, seed, result, flush=True)
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results.setdefault(case, {})[f"seed {seed}"] = result
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
