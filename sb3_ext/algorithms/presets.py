"""The settings of ``auto``. A test holds the zoo's ``default`` entries to them."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import keywords
from sb3_ext.algorithms.offline import Absent
from sb3_ext.saving import demonstrations

_SHARED = {
    "auto_scale": True,
    "learning_starts": 1000,
    "batch_size": 128,
    "n_steps": 3,
    "layer_norm": True,
    "policy_kwargs": {"net_arch": [64, 64]},
}
_DISCRETE = {
    **_SHARED,
    "learning_rate": "linear(start=2e-3, end=2e-5)",
    "buffer_size": 100_000,
    "train_freq": 4,
    "target_update_interval": 100,
    "exploration_initial_eps": 1.0,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.02,
    "double_q": True,
    "dueling": "avg",
}
_CONTINUOUS = {
    **_SHARED,
    "learning_rate": "linear(start=3e-3, end=1e-5)",
    "gamma": 0.98,
    "n_steps": 1,
    "train_freq": 1,
    "tau": 0.05,
    "action_noise_std": "linear(start=0.3, end=0.05)",
}
PRESETS: dict[str, dict[str, Any]] = {
    "DQN": {**_DISCRETE, "huber_delta": None},
    "C51": _DISCRETE,
    "Rainbow": _DISCRETE,
    "QRDQN": {**_DISCRETE, "n_quantiles": 10},
    "IQN": {**_DISCRETE, "n_quantiles": 8},
    "NAF": _CONTINUOUS,
    # The huge errors of a random start would otherwise drown the small ones that matter near the optimum.
    "DDPG": {**_CONTINUOUS, "huber_delta": 0.1},
    "TD3": {**_CONTINUOUS, "huber_delta": 0.1},
    "D4PG": _CONTINUOUS,
}
# What an override switches off, since the two would be refused together.
_DISPLACES: dict[str, dict[str, Any]] = {
    "n_atoms": {"huber_delta": None},
    "munchausen": {"double_q": False},
    "param_noise": {"noisy": False, "action_noise_std": None},
    "action_noise": {"action_noise_std": None},
    "explorer": {"action_noise_std": None},
    "replay_buffer_class": {"n_steps": 1, "prioritized": False},
}
_SMALLEST_FOR_A_CNN = 36  # SB3's fails on less.


def settings_for(algorithm: str, options: set[str], env: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """The constructor's keywords, apart from ``env``. ``options`` are the names that it takes."""
    settings = keywords(PRESETS[algorithm])
    settings.update(auto_scale=None, policy=_policy_for(env.observation_space))
    parts = env.observation_space.values() if settings["policy"] == "MultiInputPolicy" else ()
    if settings["policy"] != "CnnPolicy" and not any(map(is_image_space, parts)):
        settings["device"] = "cpu"  # Where the fused backend is.
    if "use_masking" in options:
        settings["use_masking"] = _has_masks(env, overrides)
    if not overrides.keys() & {"train_freq", "gradient_steps"}:  # As many updates for each transition as with one.
        n_envs, every = getattr(env, "num_envs", 1), settings["train_freq"]
        settings.update(train_freq=max(round(every / n_envs), 1), gradient_steps=max(round(n_envs / every), 1))
    for name, displaced in _DISPLACES.items():
        if overrides.get(name):
            settings.update({other: value for other, value in displaced.items() if other in options})
    given = keywords(overrides.get("policy_kwargs"))
    if "n_quantiles" in given:
        settings.pop("n_quantiles", None)
    return {**settings, **overrides, "policy_kwargs": settings["policy_kwargs"] | given}


def _has_masks(env: Any, overrides: dict[str, Any]) -> bool:
    if isinstance(env, Absent):
        return demonstrations.has_masks(overrides["demonstrations"])
    return (env.has_attr if isinstance(env, VecEnv) else env.has_wrapper_attr)("action_masks")


def _policy_for(space: Any) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) and sorted(space.shape)[1] >= _SMALLEST_FOR_A_CNN else "MlpPolicy"
