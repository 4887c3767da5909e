"""Every legal pair of options trains, saves without pickle, and resumes to the very same weights."""

import itertools
import random

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, DQN, IQN, QRDQN, Rainbow, load
from sb3_ext.experts import record
from tests.helpers import CONTINUOUS, Noise, action_space_for, small, stop_at, weights

pytestmark = pytest.mark.slow

SHARED = {
    "backend": ["auto", "torch"],
    "prioritized": [False, True],
    "n_steps": [1, 3],
    "teacher": [None, "expert", "demonstrations"],
    "n_envs": [1, 2],
    "scaling": [None, "VecNormalize", "auto_scale"],
}
DISCRETE_AXES = {
    "algorithm": [DQN, C51, QRDQN, IQN, Rainbow],
    "dueling": [None, "avg", "max", "naive"],
    "target": [None, "double_q", "munchausen"],
    "exploration": [None, "noisy", "param_noise"],
    "use_masking": [False, True],
    "cvar_alpha": [1.0, 0.5],
    **SHARED,
}
CONTINUOUS_AXES = {"algorithm": CONTINUOUS, "exploration": ["ou", "action_noise_std", "param_noise"], **SHARED}


def is_legal(case):
    categorical = case["algorithm"] in (C51, Rainbow)
    return not (categorical and case["target"] == "munchausen") and (case["algorithm"], case["cvar_alpha"]) != (
        DQN,
        0.5,
    )


def pairwise(axes, is_legal=lambda _: True):
    """Greedily pick cases until each legal pair of values has appeared together."""
    rng = random.Random(0)
    drawn = ({name: rng.choice(values) for name, values in axes.items()} for _ in range(600))
    candidates = [(case, set(itertools.combinations(case.items(), 2))) for case in drawn if is_legal(case)]
    missing, cases = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        cases.append(case)
        missing -= pairs
    return cases


CASES = pairwise(DISCRETE_AXES, is_legal) + pairwise(CONTINUOUS_AXES)


def test_the_cases_cover_every_legal_pair():
    for axes, illegal in ((DISCRETE_AXES, 3), (CONTINUOUS_AXES, 0)):
        cases = [case for case in CASES if case.keys() == axes.keys()]
        covered = {pair for case in cases for pair in itertools.combinations(case.items(), 2)}
        assert len(covered) == sum(len(a) * len(b) for a, b in itertools.combinations(axes.values(), 2)) - illegal


def expert(observations, action_masks=None):
    return (observations[:, 0] > 0).astype(int) if action_masks is None else action_masks.argmax(axis=1)


def continuous_expert(observations):
    return observations[:, :2]


def build(algorithm, exploration, teacher, n_envs, scaling, target=None, **options):
    """The model, and what has to be passed again at load."""

    def make():
        return Noise(action_space=action_space_for(algorithm))

    rule = continuous_expert if algorithm in CONTINUOUS else expert
    if algorithm in CONTINUOUS:
        noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
        choices = {"ou": {"action_noise": noise}, "action_noise_std": {"action_noise_std": "lin_0.5"}}
        options |= choices.get(exploration, {"param_noise": True})
    else:
        options |= {name: name in (exploration, target) for name in ("noisy", "param_noise", "double_q", "munchausen")}
        options |= {"target_update_interval": 14, "exploration_fraction": 0.9, "exploration_initial_eps": 0.8}
        if algorithm is DQN:
            del options["cvar_alpha"]
    if teacher == "demonstrations":
        options |= {"demonstrations": record(rule, make(), 2, seed=0), "pretrain_steps": 3}
    again = {"expert": rule} if teacher == "expert" else {}
    env = make_vec_env(make, n_envs)
    env = VecNormalize(env) if scaling == "VecNormalize" else env
    options["auto_scale"] = scaling == "auto_scale"
    return small(algorithm, env, buffer_size=40, train_freq=3, learning_rate="lin_0.01", **options, **again), again


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: "-".join(str(getattr(v, "__name__", v)) for v in case.values())
)
@pytest.mark.filterwarnings("error")
def test_trains_saves_and_resumes(case, tmp_path):
    total, stop = 120, 6 + 2 * (CASES.index(case) * 7 % 30)
    whole, _ = build(**case)
    initial = weights(whole)
    whole.learn(total)
    assert np.isfinite(weights(whole)).all() and (weights(whole) != initial).any()

    first, again = build(**case)
    first.learn(total, stop_at(stop)).save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")
    resumed = load(tmp_path / "model", first.get_env().unwrapped, force_reset=False, **again)
    resumed.load_replay_buffer(tmp_path / "buffer", allow_pickle=False)
    resumed.learn(total - resumed.num_timesteps, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(resumed), weights(whole))
