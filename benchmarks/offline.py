"""`learn_offline` beside plain cloning, on logs of a rule with a little noise and with a lot; and `estimate_return`.

    python -m benchmarks.offline            # everything that results/offline.jsonl still lacks
    python -m benchmarks.offline --jobs 0   # only the tables

Where d3rlpy is installed, its CQL and TD3+BC run too. The defaults were chosen on Stock and Thermostat, with seed 1.
"""

import time
import warnings
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import numpy as np

from benchmarks import runs, tasks
from benchmarks.untuned import number
from sb3_ext import DQN, TD3
from sb3_ext.experts import batched, record
from sb3_ext.offline import estimate_return
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

SEEDS = range(701, 704)
STEPS, UPDATES, EPISODES = 20_000, 10_000, 20
# The chance of a random discrete action, and the Gaussian noise on a continuous one in [-1, 1].
NOISE = {"narrow": 0.1, "broad": 0.6}
METHODS = ["offline", "cloning", "d3rlpy"]


def noisy_rule(env_id: str, noise: float, seed: int):
    task, rng = tasks.OWN[env_id], np.random.default_rng(seed)
    space = task.action_space

    def act(observation):
        action = task.rule(observation, *task.best_constants)
        if isinstance(space, gym.spaces.Discrete):
            return rng.integers(space.n) if rng.random() < noise else action
        return np.clip(action + rng.normal(0, noise) * (space.high - space.low) / 2, space.low, space.high)

    return batched(act)


def logs_of(env_id: str, noise: float, seed: int) -> dict:
    return record(noisy_rule(env_id, noise, seed), env_id, STEPS // tasks.OWN[env_id].steps, seed=seed)


def mean_return(act, env_id: str, steps: int, gamma: float = 1.0) -> float:
    """``act`` takes a batch of observations. There is no time limit but ``steps``."""
    envs, total = gym.vector.SyncVectorEnv([tasks.OWN[env_id]] * EPISODES), 0.0
    observations = envs.reset(seed=EVALUATION_SEED)[0]
    for step in range(steps):
        observations, rewards, *_ = envs.step(act(observations))
        total += gamma**step * rewards.mean()
    return float(total)


def model_for(env_id: str, logs: dict, seed: int, **options):
    space = tasks.OWN[env_id].action_space
    algorithm = DQN if isinstance(space, gym.spaces.Discrete) else TD3
    return algorithm.auto(None, action_space=space, demonstrations=logs, seed=seed, **options)


def peer(env_id: str, logs: dict, seed: int):
    """With its defaults, and its scalers for observations, actions and rewards."""
    import d3rlpy

    d3rlpy.seed(seed)
    space, scalers = tasks.OWN[env_id].action_space, d3rlpy.preprocessing
    options = {
        "observation_scaler": scalers.StandardObservationScaler(),
        "reward_scaler": scalers.StandardRewardScaler(),
    }
    if isinstance(space, gym.spaces.Discrete):
        algorithm = d3rlpy.algos.DiscreteCQLConfig(**options).create()
    else:
        bounds = scalers.MinMaxActionScaler(space.low, space.high)
        algorithm = d3rlpy.algos.TD3PlusBCConfig(action_scaler=bounds, **options).create()
    columns = (logs[name] for name in ("observations", "actions", "rewards", "terminations", "truncations"))
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(d3rlpy.dataset.MDPDataset(*columns), UPDATES, UPDATES, **quiet)
    return algorithm.predict


def train(env_id: str, noise: float, method: str, seed: int) -> dict:
    logs, rule, steps = logs_of(env_id, noise, seed), noisy_rule(env_id, noise, seed), tasks.OWN[env_id].steps
    start = time.process_time()
    if method == "d3rlpy":
        act = peer(env_id, logs, seed)
        return {"training_seconds": time.process_time() - start, "score": mean_return(act, env_id, steps)}
    # So much of it that the values play no part.
    model = model_for(env_id, logs, seed, conservatism=1e4 if method == "cloning" else 1).learn_offline(UPDATES)
    result = {"training_seconds": time.process_time() - start, "logs": mean_return(rule, env_id, steps)}

    def greedy(observations):
        return model.predict(observations, deterministic=True)[0]

    result["score"] = mean_return(greedy, env_id, steps)
    if method == "offline":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result.update(vars(estimate_return(model, logs)))
        for name, act in {"true": greedy, "true_logged": rule}.items():
            result[name] = mean_return(act, env_id, round(5 / (1 - model.gamma)), model.gamma)
        result["warned"] = any("is a guess" in str(warning.message) for warning in caught)
    return result


def study() -> Study:
    cases = [
        Case(
            env,
            method,
            width,
            SEEDS[:1] if method == "d3rlpy" else SEEDS,
            {"noise": noise, "steps": STEPS, "updates": UPDATES},
            partial(train, env, noise, method),
        )
        for env in tasks.OWN
        for width, noise in NOISE.items()
        for method in METHODS
    ]
    return runs.study("offline", cases)


def tables(study: Study) -> list[str]:
    def median(case: Case, key: str) -> str:
        values = [result[key] for result in study.finished(case).values()]
        return number(np.median(values)) if values else ""

    def cell(case: Case) -> str:
        scores, seconds = study.scores(case), [result["training_seconds"] for result in study.finished(case).values()]
        worst = number(min(scores)) if len(scores) > 1 else "one seed"
        return f"{median(case, 'score')} ({worst}), {np.median(seconds):.0f} s" if scores else ""

    scores = [["Task", "Logs", "Their return", "`learn_offline`", "Cloning", "d3rlpy"], ["---", "---", *["---:"] * 4]]
    estimates = [["Task", "Logs", "`estimated`", "True", "`logged`", "True", "Warned"], ["---", "---", *["---:"] * 5]]
    for first in range(0, len(study.cases), len(METHODS)):
        ours, *others = study.cases[first : first + len(METHODS)]
        names = [ours.env.partition("-")[0], ours.variant]
        scores.append([*names, median(ours, "logs"), *map(cell, (ours, *others))])
        warned = sum(result["warned"] for result in study.finished(ours).values())
        figures = [median(ours, key) for key in ("estimated", "true", "logged", "true_logged")]
        estimates.append([*names, *figures, f"{warned} of {len(study.scores(ours))}"])
    return [runs.markdown(scores), runs.markdown(estimates)]


if __name__ == "__main__":
    whole = study()
    runs.train_missing(
        Study(whole.path, [case for case in whole.cases if case.algo != "d3rlpy" or find_spec("d3rlpy")]), __doc__
    )
    print(*tables(study()), sep="\n\n")
