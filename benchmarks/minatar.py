"""MinAtar's five games for one million frames: one setting, and SB3's DQN with the same network, updates and seeds.

pip install minatar   # GPL, so no dependency of the package
python -m benchmarks.minatar
"""

from functools import partial

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

import sb3_ext
from benchmarks import runs
from sb3_ext.study import plot
from sb3_ext.study.cases import Case, Study
from sb3_ext.study.curve import Curve, training_return
from sb3_ext.study.zoo_cases import EVALUATION_SEED

FRAMES, EPISODES, N_ENVS = 1_000_000, 48, 16
SEEDS = (111, 112, 113)
# Rainbow's means after 10M frames, read off published plots.
PUBLISHED = {"asterix": 42, "breakout": 11, "freeway": 57, "seaquest": 10, "space_invaders": 92}
# All that SB3's DQN can take. There is no convolution, which would take most of the time.
SHARED = {
    "learning_rate": 1e-3,  # It falls to 0.
    "buffer_size": 200_000,
    "learning_starts": 5000,
    "batch_size": 128,
    "train_freq": 1,
    "n_steps": 3,
    "target_update_interval": 1000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
    "policy_kwargs": {"net_arch": [128, 128]},
}
AGENTS = {
    "ext_qrdqn": (sb3_ext.QRDQN, {"n_quantiles": 16, "double_q": True}),
    "dqn": (sb3.DQN, {}),
}


def make_env(game: str) -> gym.Env:
    """As ``MinAtar/Breakout-v0`` and the like: all six actions, and sticky actions."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=False), 10_000)


def train(game: str, algo: str, settings: dict, seed: int) -> dict:
    envs = partial(make_vec_env, partial(make_env, game), N_ENVS)
    falling = {"learning_rate": LinearSchedule(settings["learning_rate"], 0, 1)}
    model = AGENTS[algo][0]("MlpPolicy", envs(), seed=seed, **settings | falling)
    model.learn(FRAMES, curve := Curve(FRAMES, 20, partial(training_return, episodes=100)))
    score = sb3_ext.evaluate(model, envs(), EPISODES, seed=EVALUATION_SEED).mean()
    return {"score": float(score), "steps": FRAMES, "curve": curve.values}


def study() -> Study:
    cases = [
        Case(game, algo, "default", SEEDS, SHARED | own, partial(train, game, algo, SHARED | own))
        for game in PUBLISHED
        for algo, (_, own) in AGENTS.items()
    ]
    return runs.study("minatar", cases)


def table(study: Study) -> str:
    rows = [["Game", "`QRDQN`", "SB3's DQN", "Rainbow at 10M frames"], ["---", "---", "---", "---:"]]
    for game, published in PUBLISHED.items():
        each = [study.scores(case) for case in study.cases if case.env == game]
        cells = [f"**{np.mean(scores):.1f}** ({', '.join(f'{score:.1f}' for score in scores)})" for scores in each]
        rows.append([game.replace("_", " ").title(), *cells, str(published)])
    return runs.markdown(rows)


if __name__ == "__main__":
    print(table(finished := runs.train_missing(study(), __doc__)))
    plot.curves(finished, "return of the last 100 training episodes").savefig(runs.IMAGES / "minatar.png")
