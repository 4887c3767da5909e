"""Fitting a registration's settings for ``auto`` to an environment. A test holds the zoo's ``default`` to them."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.datasets import demonstrations
from sb3_ext.envs import masking
from sb3_ext.envs.any_env import check_is_env, has_attr
from sb3_ext.envs.flattening import flat_space
from sb3_ext.policies.extractors import GridCNN, SmallImagesFlat, is_board, is_small_image
from sb3_ext.registry import Candidates
from sb3_ext.training.offline import AbsentEnv
from sb3_ext.utils.checks import Keywords, keywords

SEARCHED_IN_ALL: dict[str, Candidates] = {
    "learning_rate": (5e-5, 5e-3),
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "net_arch": ["64,64", "128,128", "256,256"],
}
# What an override switches off, since the two would be refused together.
_DISPLACES: dict[str, dict[str, object]] = {
    "n_atoms": {"huber_delta": None},
    "huber_delta": {"n_atoms": None},
    "layer_norm": {"batch_norm": False},
    "use_sde": {"noise_repeat": 1},
    "munchausen": {"double_q": False},
    "param_noise": {"noisy": False, "action_noise_std": None},
    "action_noise": {"action_noise_std": None},
    "explorer": {"action_noise_std": None},
    "replay_buffer_class": {"n_steps": 1, "prioritized": False, "recency": 0},
    "prioritized": {"recency": 0},
}


def settings_for(preset: Mapping[str, object], options: set[str], env: Any, overrides: Keywords) -> Keywords:
    """The constructor's keywords, apart from ``env``. ``options`` are the names that it takes."""
    check_is_env(env)
    settings = keywords(dict(preset))
    settings.update(auto_scale=None, policy=_policy_for(space := flat_space(env.observation_space)))
    parts = space.values() if isinstance(space, spaces.Dict) else ()
    if any(map(is_small_image, parts)):
        settings["policy_kwargs"] = {**settings["policy_kwargs"], "features_extractor_class": SmallImagesFlat}
    elif is_board(space) and "policy" not in overrides:
        settings["policy_kwargs"] = {**settings["policy_kwargs"], "features_extractor_class": GridCNN}
    if not any(map(_needs_a_cnn, [space, *parts])):
        settings["device"] = "cpu"  # Where the fused backend is.
    if "use_masking" in options:
        settings["use_masking"] = _has_masks(env, overrides)
    if not overrides.keys() & {"train_freq", "gradient_steps"}:  # As many updates for each transition as with one.
        n_envs, every = getattr(env, "num_envs", 1), settings["train_freq"]
        settings.update(train_freq=max(round(every / n_envs), 1), gradient_steps=max(round(n_envs / every), 1))
    settings.update({name: value for name, value in displaced_by(overrides).items() if name in options})
    is_normalized = isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None
    if settings.get("n_atoms") and "ent_coef" in options and not overrides.keys() & {"v_min", "v_max"}:
        # Without `auto_scale`, nothing would fit the support to the returns and their bonus for entropy.
        settings["n_atoms"] = None if is_normalized or overrides.get("auto_scale") is False else settings["n_atoms"]
    given = keywords(overrides.get("policy_kwargs"))
    if "n_quantiles" in given:
        settings.pop("n_quantiles", None)
    return {**settings, **overrides, "policy_kwargs": settings["policy_kwargs"] | given}


def displaced_by(overrides: Mapping[str, object]) -> dict[str, object]:
    return {name: value for key, others in _DISPLACES.items() if overrides.get(key) for name, value in others.items()}


def _has_masks(env: Any, overrides: Keywords) -> bool:
    if isinstance(env, AbsentEnv):
        return demonstrations.has_masks(overrides["demonstrations"])
    has_method = has_attr(env, "action_masks") if isinstance(env, VecEnv) else env.has_wrapper_attr("action_masks")
    return has_method or masking.is_observed(flat_space(env.observation_space), env.action_space)


def _needs_a_cnn(space: spaces.Space) -> bool:
    return is_image_space(space) and not is_small_image(space)


def _policy_for(space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if _needs_a_cnn(space) else "MlpPolicy"
