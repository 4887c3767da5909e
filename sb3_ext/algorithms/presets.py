"""How ``auto`` chooses a model's arguments.

It starts from the algorithm's ``registration.auto``, fits those values to the environment, and lays the user's
overrides on top. A test keeps the entry ``default`` in each of the zoo's configs in step with these values.
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.datasets import demonstrations
from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import has_only_choices
from sb3_ext.envs.any_env import check_is_env, has_attr
from sb3_ext.envs.flattening import flat_space, parts_of
from sb3_ext.policies.byte_images import LogGridCNN, LogSmallImagesFlat
from sb3_ext.policies.extractors import GridCNN, is_board, is_small_image
from sb3_ext.registry import Candidates
from sb3_ext.training.offline import AbsentEnv
from sb3_ext.utils.checks import Keywords, keywords

# The part of the search space that all algorithms share.
SEARCHED_IN_ALL: dict[str, Candidates] = {
    "learning_rate": (5e-5, 5e-3),
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "net_arch": ["64,64", "128,128", "256,256"],
}
# However many environments there are, each takes this many steps in a rollout, so that advantages can look ahead.
_SHORTEST_ROLLOUT = 32
# When the user turns on a key, the preset's settings that would clash with it get these values.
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
    """Choose all of a constructor's arguments apart from ``env``.

    :param preset: The algorithm's ``registration.auto``.
    :param options: The names that the constructor takes.
    :param env: An environment of any supported kind, or the ``AbsentEnv`` of a model that learns from logs.
    :param overrides: The user's arguments, which always win.
    """
    check_is_env(env)
    settings = keywords({"policy_kwargs": {}, **preset})
    settings["auto_scale"] = None  # On wherever it is possible.

    space = flat_space(env.observation_space)
    _choose_networks(settings, space, overrides)
    if "recency" in settings and any(is_image_space(part) or is_board(part) for _, part in parts_of(space)):
        settings["recency"] = 0.0  # In games and mazes, an old and rare success must stay in view.
    if "use_masking" in options:
        settings["use_masking"] = has_only_choices(env.action_space) and _has_masks(env, overrides)
    n_envs = getattr(env, "num_envs", 1)
    if "train_freq" not in options:  # On-policy: the environments share a rollout.
        settings["n_steps"] = max(settings["n_steps"] // n_envs, _SHORTEST_ROLLOUT)
    elif "train_freq" not in overrides and "gradient_steps" not in overrides:
        _keep_updates_per_transition(settings, n_envs)

    # Take back whatever would clash with the user's arguments.
    settings.update({name: value for name, value in displaced_by(overrides).items() if name in options})
    has_entropy_bonus = "ent_coef" in options
    if settings.get("n_atoms") and has_entropy_bonus and _lacks_a_support(env, overrides):
        settings["n_atoms"] = None
    given_policy_kwargs = keywords(overrides.get("policy_kwargs"))
    if "n_quantiles" in given_policy_kwargs:
        settings.pop("n_quantiles", None)

    return {**settings, **overrides, "policy_kwargs": settings["policy_kwargs"] | given_policy_kwargs}


def displaced_by(overrides: Mapping[str, object]) -> dict[str, object]:
    """Give the values that turn off each setting that would clash with these overrides."""
    displaced: dict[str, object] = {}
    for name, others in _DISPLACES.items():
        if overrides.get(name):
            displaced.update(others)
    return displaced


def _choose_networks(settings: Keywords, space: spaces.Space, overrides: Keywords) -> None:
    """Set the policy, the features extractor and the device in ``settings``, to suit the observation space."""
    dict_parts = []
    if isinstance(space, spaces.Dict):
        settings["policy"] = "MultiInputPolicy"
        dict_parts = list(space.values())
    elif _is_large_image(space):
        settings["policy"] = "CnnPolicy"
    else:
        settings["policy"] = "MlpPolicy"

    if any(is_small_image(part) for part in dict_parts):
        settings["policy_kwargs"] = {**settings["policy_kwargs"], "features_extractor_class": LogSmallImagesFlat}
    elif is_board(space) and "policy" not in overrides:
        extractor = LogGridCNN if is_small_image(space) else GridCNN
        settings["policy_kwargs"] = {**settings["policy_kwargs"], "features_extractor_class": extractor}

    if not any(_is_large_image(part) for part in [space, *dict_parts]):
        settings["device"] = "cpu"  # The fused backend runs only there.


def _is_large_image(space: spaces.Space) -> bool:
    """Whether the space is an image that is large enough for SB3's convolutions."""
    return is_image_space(space) and not is_small_image(space)


def _has_masks(env: Any, overrides: Keywords) -> bool:
    """Whether there are action masks: from ``action_masks()``, in the observation, or without ``env`` in the logs."""
    if isinstance(env, AbsentEnv):
        return demonstrations.has_masks(overrides["demonstrations"])
    has_method = has_attr(env, "action_masks") if isinstance(env, VecEnv) else env.has_wrapper_attr("action_masks")
    return has_method or masking.is_observed(flat_space(env.observation_space), env.action_space)


def _keep_updates_per_transition(settings: Keywords, n_envs: int) -> None:
    """Change ``settings`` so that ``n_envs`` environments give as many updates for each transition as one does."""
    transitions_per_update = settings["train_freq"]
    settings["train_freq"] = max(round(transitions_per_update / n_envs), 1)
    settings["gradient_steps"] = max(round(n_envs / transitions_per_update), 1)


def _lacks_a_support(env: Any, overrides: Keywords) -> bool:
    """Whether neither the user nor ``auto_scale`` will fit a categorical critic's support to the returns."""
    if "v_min" in overrides or "v_max" in overrides:
        return False
    has_vec_normalize = isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None
    return has_vec_normalize or overrides.get("auto_scale") is False
