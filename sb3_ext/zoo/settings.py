"""From a config file to checked hyperparameters."""

import filecmp
import importlib
import inspect
import os
import runpy
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rl_zoo3 import exp_manager
from rl_zoo3.utils import get_class_by_name
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.algorithms.c51 import C51
from sb3_ext.algorithms.naf import NAF
from sb3_ext.algorithms.sac import SAC
from sb3_ext.registry import check_names
from sb3_ext.settings import DECLARED, MAX_ENVS, NETWORKS, Setting, cleaned
from sb3_ext.utils.checks import checked, flag, integer, keywords, nearest, number
from sb3_ext.zoo import yaml_files
from sb3_ext.zoo.names import nearest_attribute, resolve
from sb3_ext.zoo.yaml_files import Entry

# What the zoo takes out before it calls the constructor.
ZOO_KEYS = (
    *("n_timesteps", "n_envs", "normalize", "frame_stack", "env_wrapper", "vec_env_wrapper", "env_kwargs"),
    *("monitor_kwargs", "callback", "noise_type", "noise_std", "offline_updates"),
)
_FLAGS = {"seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb", "env": "--env"}
_EVALUATED = (
    *("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"),
    *("action_noise", "monitor_kwargs"),
)
_DOTTED = ("expert", "explorer", "param_noise_metric", "make_env")
_IN_THE_NETWORKS = {name for name, setting in DECLARED.items() if setting.fixed_once == NETWORKS}
_SUPPORT = {"v_min": -100, "v_max": 100}  # Where a command turns off an entry's `auto_scale`.
_ACTION_NOISES = ("normal", "ornstein-uhlenbeck")
_NOISES = (*_ACTION_NOISES, "adaptive-param", *(f"adaptive-param-{name}" for name in _ACTION_NOISES))


def shipped(algo: str) -> str:
    """The path of this package's config for an id: in the wheel, or at the top of a checkout."""
    in_wheel = Path(__file__).with_name("configs")
    return str((in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "zoo_configs") / f"{algo}.yml")


def entry_for(config: str, env_id: str, is_atari: bool) -> Entry:
    """A copy of the entry that applies to an environment, from a YAML file, a Python file or a module."""
    is_yaml = config.lower().endswith((".yml", ".yaml"))
    if is_yaml:
        entries = yaml_files.read(config)
    elif config.endswith(".py"):
        entries = runpy.run_path(config, run_name=_module_name(config)).get("hyperparams")
    elif os.path.isfile(config) or os.path.dirname(config):
        raise ValueError(f"A config is a .yml, .yaml or .py file or the name of a module, not {config}")
    else:
        entries = getattr(importlib.import_module(config), "hyperparams", None)
    if not isinstance(entries, dict):
        raise ValueError(f"{config} must map environment ids to hyperparameters (in Python, as `hyperparams`)")
    wanted = [env_id, *(["atari"] if is_atari else []), "default"]
    name = next((name for name in wanted if name in entries), None)
    if name is None:
        raise ValueError(f"{config} has no entry `{'` or `'.join(wanted)}`.{nearest(env_id, map(str, entries))}")
    if not isinstance(entries[name], dict):
        raise ValueError(f"The entry `{name}` in {config} must hold indented `name: value` lines")
    print(f"Using the entry `{name}` of {config}")
    return keywords(yaml_files.unquoted(entries[name]) if is_yaml else entries[name])


def _module_name(path: str) -> str | None:
    """Under which the file can be imported, so that --gym-packages finds the classes that a run saves by name."""
    spec = find_spec(name) if (name := Path(path).stem).isidentifier() else None
    return name if spec and spec.origin and Path(spec.origin).resolve() == Path(path).resolve() else None


def is_shipped(config: str, algo: str) -> bool:
    return os.path.isfile(config) and filecmp.cmp(config, shipped(algo), shallow=False)


def yielding_to(given: Entry, entry: Entry, algorithm: type[BaseAlgorithm], loads_model: bool) -> Entry:
    """One of this package's entries, without what cannot go with the command's own settings or its model."""
    if loads_model:
        return {name: value for name, value in entry.items() if name not in _IN_THE_NETWORKS}
    normalizes = given.get("normalize") not in (None, "None") and _normalization(given["normalize"])
    scales_by_hand = normalizes or "VecNormalize" in str(given.get("vec_env_wrapper")) or given.keys() & _SUPPORT.keys()
    if entry.get("auto_scale") and (scales_by_hand or cleaned("auto_scale", given.get("auto_scale")) is False):
        if issubclass(algorithm, SAC) and not given.keys() & _SUPPORT.keys():  # As in `auto`.
            entry = {name: value for name, value in entry.items() if name != "n_atoms"}
        return {**entry, "auto_scale": False, **(_SUPPORT if issubclass(algorithm, C51) else {})}
    return entry


def tidied(entry: Entry, algorithm: type[BaseAlgorithm]) -> Entry:
    """The entry as the zoo's other verbs expect to find it saved. Unknown names are refused."""
    for name in entry.keys() & _FLAGS.keys():
        raise ValueError(f"`{name}` is not set in a config: pass {_FLAGS[name]}")
    check_names(algorithm, map(str, entry), also=(*ZOO_KEYS, "policy"))
    entry = {name: None if isinstance(value, str) and value == "None" else value for name, value in entry.items()}
    entry = {name: value for name, value in entry.items() if value is not None or name not in (*ZOO_KEYS, *_EVALUATED)}
    for name in ("policy", "n_timesteps"):
        if entry.get(name) is None:
            raise ValueError(f"The config lacks `{name}`")
    counts = {"offline_updates": integer(0), "n_envs": integer(1, MAX_ENVS), "frame_stack": integer(1)}
    entry.update({name: checked(name, entry[name], counts[name]) for name in entry.keys() & counts})
    least = 0 if entry.get("offline_updates") else 1
    entry["n_timesteps"] = checked("n_timesteps", entry["n_timesteps"], integer(least))
    if entry.get("offline_updates") and (entry.get("demonstrations") is None or algorithm is NAF):
        raise ValueError("`offline_updates` needs `demonstrations`, and an off-policy id other than `naf`")
    if "gamma" in entry and not callable(gamma := cleaned("gamma", entry["gamma"])):
        entry["gamma"] = gamma  # A schedule is saved as it was typed.
    if "normalize" in entry:
        entry["normalize"] = _normalization(entry["normalize"])
    if entry.get("frame_stack", 1) > 1 and normalizes_observations(entry) and issubclass(algorithm, OffPolicyAlgorithm):
        raise ValueError(
            "A replay buffer cannot store frames that are stacked after `normalize`. In place of `frame_stack`, use "
            f"env_wrapper: [gymnasium.wrappers.FrameStackObservation: {{stack_size: {entry['frame_stack']}}}]"
        )
    if "env_kwargs" in entry:
        entry["env_kwargs"] = checked("env_kwargs", entry["env_kwargs"], keywords)
    policy = entry["policy"]
    if isinstance(policy, str) and "." not in policy and policy not in algorithm.policy_aliases:
        known = list(algorithm.policy_aliases)
        raise ValueError(f"`policy` must be {', '.join(known)} or module.name, not {policy!r}.{nearest(policy, known)}")
    return entry


def _normalization(value: object) -> bool | dict[str, object]:
    """The only forms that the zoo's verbs all read alike: a boolean, or a dict that is not empty."""
    if str(value).strip().lower() not in ("true", "false"):
        value = evaluated("normalize", value)
    if not isinstance(value, dict):
        try:
            return flag(value)
        except ValueError:
            raise ValueError(f"`normalize` must be True, False or a dict, not {value!r:.200}") from None
    known = list(inspect.signature(VecNormalize).parameters)[1:]
    for name in value.keys() - known:
        raise ValueError(f"`normalize` has no setting `{name}`.{nearest(str(name), known)}")
    return value or True


def normalizes_observations(entry: Entry) -> bool:
    value = entry.get("normalize")
    return bool(value.get("norm_obs", True) if isinstance(value, dict) else value)


def evaluated(name: str, value: object) -> Any:
    """Text as Python, with the names in scope that the zoo would have. In a mapping, that is the text for a class."""
    if name == "policy_kwargs" and isinstance(value, dict):
        classes = value.keys() & {"activation_fn", "optimizer_class", "features_extractor_class"}
        return {**value, **{key: evaluated(key, value[key]) for key in classes}}
    if not isinstance(value, str):
        return value
    scope = dict(vars(exp_manager))
    try:
        return eval(value, scope)
    except Exception as error:
        hint = nearest(error.name or "", scope) if isinstance(error, NameError) else nearest_attribute(error)
        raise ValueError(f"`{name}`: cannot evaluate {value!r}: {error}.{hint}") from error


def as_arguments(entry: Entry, declared: Mapping[str, Setting] = DECLARED) -> Entry:
    """A copy with its text evaluated, its names imported and its values checked.

    :param declared: The settings of the algorithm that it is for.
    """
    entry = keywords(entry)
    entry.update({name: evaluated(name, entry[name]) for name in _EVALUATED if name in entry})
    entry.update({name: resolve(name, entry[name]) for name in _DOTTED if name in entry})
    for name in entry.keys() & {"env_wrapper", "vec_env_wrapper", "callback"}:  # The zoo imports them again.
        for item in entry[name] if isinstance(entry[name], list) else [entry[name]]:
            resolve(name, next(iter(item), None) if isinstance(item, dict) else item, get_class_by_name)
    _split_noise(entry)
    for name in entry.keys() & declared.keys():  # Now, and not in a search's first trial.
        checked(name, entry[name], declared[name].check)
    return entry


def _split_noise(entry: Entry) -> None:
    """Turn ``adaptive-param`` into parameter noise, and leave the zoo any action noise."""
    kind, std = entry.pop("noise_type", None), entry.pop("noise_std", None)
    if kind is None:
        if std is not None:
            raise ValueError("`noise_std` does nothing without `noise_type`")
        return
    kind = str(kind).strip()
    if kind not in _NOISES:
        raise ValueError(f"`noise_type` must be one of {', '.join(_NOISES)}, not {kind!r}.{nearest(kind, _NOISES)}")
    if kind.startswith("adaptive-param"):
        entry["param_noise"] = True
        entry.setdefault("param_noise_distance", std)
    if kind.endswith(_ACTION_NOISES):
        entry.update(noise_type=kind.removeprefix("adaptive-param-"), noise_std=checked("noise_std", std, number(0)))
