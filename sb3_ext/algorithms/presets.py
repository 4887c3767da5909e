"""How ``auto`` chooses a model's arguments.

It starts from the algorithm's ``registration.auto``, fits those values to the environment, and lays the user's
overrides on top. A test keeps the entry ``default`` in each of the zoo's configs in step with these values.
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.algorithms import grid_presets
from sb3_ext.datasets import demonstrations
from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import has_only_choices
from sb3_ext.envs.any_env import check_is_env, has_attr
from sb3_ext.envs.flattening import flat_space
from sb3_ext.envs.grids import grids_in
from sb3_ext.policies.byte_images import LogSmallImagesFlat
from sb3_ext.policies.extractors import is_small_image
from sb3_ext.registry import Candidates, Registration
from sb3_ext.settings import DECLARED, cleaned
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
# The `buffer_size` of a class whose preset names none.
_SB3_BUFFER_SIZE = 1_000_000
# When the user turns on a key, the preset's settings that would clash with it get these values.
_DISPLACES: dict[str, dict[str, object]] = {
    "n_atoms": {"huber_delta": None},
    "huber_delta": {"n_atoms": None},
    "layer_norm": {"batch_norm": False},
    "munchausen": {"double_q": False},
    "param_noise": {"noisy": False, "action_noise_std": None},
    "action_noise": {"action_noise_std": None},
    "explorer": {"action_noise_std": None},
    "replay_buffer_class": {"n_steps": 1, "prioritized": False, "recency": 0},
    "prioritized": {"recency": 0},
}


def settings_for(registration: Registration, options: set[str], env: Any, overrides: Keywords) -> Keywords:
    """Choose all of a constructor's arguments apart from ``env``.

    :param registration: The algorithm's registration, which holds its presets.
    :param options: The names that the constructor takes.
    :param env: An environment of any supported kind, or the ``AbsentEnv`` of a model that learns from logs.
    :param overrides: The user's arguments, which always win.
    """
    check_is_env(env)
    settings = keywords({"policy_kwargs": {}, **registration.auto})
    settings["auto_scale"] = None  # On wherever it is possible.

    space = flat_space(env.observation_space)
    if _is_on("memory", overrides):
        space = _as_vectors(space)  # `memory` excludes convolutions, so nothing below may see a grid.
    kind = grid_presets.main_grid_kind(space)
    if overrides.get("policy") != "MlpPolicy":
        settings.update(grid_presets.settings_for(registration.auto_by_grid, space))
    if kind is not None and "recency" in settings:
        settings["recency"] = 0.0  # In games and mazes, an old and rare success must stay in view.
    if kind is not None and "buffer_size" in options:
        size = settings.get("buffer_size", _SB3_BUFFER_SIZE)
        settings["buffer_size"] = min(size, grid_presets.largest_buffer_size(space))
    _choose_networks(settings, env, space, options, overrides)
    if "use_masking" in options:
        settings["use_masking"] = has_only_choices(env.action_space) and _has_masks(env, overrides)
    n_envs = getattr(env, "num_envs", 1)
    if "train_freq" not in options:  # On-policy: the environments share a rollout.
        settings["n_steps"] = max(settings["n_steps"] // n_envs, _SHORTEST_ROLLOUT)
    elif "train_freq" not in overrides and "gradient_steps" not in overrides:
        _keep_updates_per_transition(settings, n_envs)

    # Take back whatever would clash with the user's arguments.
    settings.update({name: value for name, value in displaced_by(overrides).items() if name in options})
    has_munchausen_for_grid = settings.get("munchausen") and "munchausen" not in registration.auto
    if has_munchausen_for_grid and not _suits_munchausen(env, {**settings, **overrides}):
        del settings["munchausen"]
    has_entropy_bonus = "ent_coef" in options
    if settings.get("n_atoms") and has_entropy_bonus and _lacks_a_support(env, overrides):
        settings["n_atoms"] = None
    given_policy_kwargs = keywords(overrides.get("policy_kwargs"))
    if "n_quantiles" in given_policy_kwargs:
        settings.pop("n_quantiles", None)

    policy_kwargs = _joined_policy_kwargs(settings["policy_kwargs"], given_policy_kwargs)
    return {**settings, **overrides, "policy_kwargs": policy_kwargs}


def displaced_by(overrides: Mapping[str, object]) -> dict[str, object]:
    """Give the values that turn off each setting that would clash with these overrides."""
    displaced: dict[str, object] = {}
    for name, others in _DISPLACES.items():
        if _is_on(name, overrides):
            displaced.update(others)
    return displaced


def _is_on(name: str, arguments: Mapping[str, object]) -> bool:
    """Whether the arguments turn a setting on. Text from a config, such as ``"false"``, counts for what it says."""
    value = arguments.get(name)
    if isinstance(value, str) and name in DECLARED:
        value = cleaned(name, value)
    return bool(value)


def _as_vectors(space: spaces.Space) -> spaces.Space:
    """Flatten a space to a vector, or each part of a ``Dict``."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: spaces.flatten_space(part) for key, part in space.items()})
    return spaces.flatten_space(space)


def _suits_munchausen(env: Any, arguments: Keywords) -> bool:
    """Whether ``auto`` may choose Munchausen's target.

    That target needs ``Discrete`` actions, and excludes ``double_q``. With masks, ``q_values`` could not subtract its
    bonus. And it would widen the gaps that cloning and the conservative penalty make, whose weights were chosen
    without it.
    """
    imitates = any(arguments.get(name) is not None for name in ("expert", "demonstrations"))
    clashes = _is_on("double_q", arguments) or _is_on("use_masking", arguments)
    return isinstance(env.action_space, spaces.Discrete) and not clashes and not imitates


def _choose_networks(settings: Keywords, env: Any, space: spaces.Space, options: set[str], overrides: Keywords) -> None:
    """Set the policy, its arguments and the device in ``settings``, to suit the observation space."""
    kind = grid_presets.main_grid_kind(space)
    if isinstance(space, spaces.Dict):
        settings["policy"] = "MultiInputPolicy"
    else:
        settings["policy"] = "CnnPolicy" if kind == "frames" else "MlpPolicy"
    if kind != "frames":
        settings["device"] = "cpu"  # The fused backend runs only there.

    if _user_chose_network(overrides):
        return
    _check_grids(env, space, overrides)
    if kind is not None:
        has_critics = "action_noise" in options  # Only the off-policy classes for continuous actions take it.
        network = grid_presets.network_arguments(space, env.action_space, has_action_inputs=has_critics)
        settings["policy_kwargs"] = settings["policy_kwargs"] | network
    elif isinstance(space, spaces.Dict) and any(map(is_small_image, space.values())):
        settings["policy_kwargs"] = settings["policy_kwargs"] | {"features_extractor_class": LogSmallImagesFlat}


def _user_chose_network(overrides: Keywords) -> bool:
    """Whether the user has named an extractor or a policy. ``"MultiInputPolicy"`` is no choice: any Dict needs it."""
    names_extractor = "features_extractor_class" in keywords(overrides.get("policy_kwargs"))
    names_policy = "policy" in overrides and overrides["policy"] != "MultiInputPolicy"
    return names_extractor or names_policy


def _check_grids(env: Any, space: spaces.Space, overrides: Keywords) -> None:
    """Raise if ``space`` hides frames or a board, or if the user's arguments expect one that it does not hold."""
    grid_presets.check_stacking(env)
    if isinstance(env, AbsentEnv) and "observation_space" not in overrides:
        grid_presets.check_logs_hide_no_grid(space)
    policy_kwargs = keywords(overrides.get("policy_kwargs"))
    extractor_kwargs = keywords(policy_kwargs.get("features_extractor_kwargs"))
    if extractor_kwargs.keys() & {"places", "channels_last"} and not grids_in(space):
        raise ValueError(f"`places` and `channels_last` are for frames and boards, but {space} gets no convolution")


def _joined_policy_kwargs(chosen: Keywords, given: Keywords) -> Keywords:
    """Lay the user's ``policy_kwargs`` over the chosen ones, and the same for the extractor's arguments in them."""
    joined = chosen | given
    name = "features_extractor_kwargs"
    if name in chosen and name in given:
        joined[name] = chosen[name] | keywords(given[name])
    return joined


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
