"""Turn a config file into checked hyperparameters.

An entry goes through four steps:

1. ``entry_for`` picks it from the config.
2. ``without_conflicts`` drops what clashes with the command line, if the config is this package's own.
3. ``tidied`` checks its names, and gives the form that is saved with the run.
4. ``as_arguments`` evaluates its text and imports its names, for the constructor.
"""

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

# The keys that are taken out of an entry before the constructor is called.
ZOO_KEYS = (
    "n_timesteps",
    "n_envs",
    "normalize",
    "frame_stack",
    "env_wrapper",
    "vec_env_wrapper",
    "env_kwargs",
    "monitor_kwargs",
    "callback",
    "noise_type",
    "noise_std",
    "offline_updates",
)
# The constructor's arguments that come from the command line, with their flags.
_SET_BY_FLAG = {
    "seed": "--seed",
    "device": "--device",
    "verbose": "--verbose",
    "tensorboard_log": "-tb",
    "env": "--env",
}
# The keys whose text is a Python expression.
_EXPRESSION_KEYS = (
    "policy_kwargs",
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "rollout_buffer_class",
    "rollout_buffer_kwargs",
    "action_noise",
    "monitor_kwargs",
)
# The keys whose text is a `module.name`.
_DOTTED_NAME_KEYS = ("expert", "explorer", "param_noise_metric", "make_env")
# The settings that cannot change once the networks are built.
_NETWORK_SETTINGS = {name for name, setting in DECLARED.items() if setting.fixed_once == NETWORKS}
# The range of C51's atoms when a command turns off an entry's `auto_scale`, which would have chosen it.
_FALLBACK_SUPPORT = {"v_min": -100, "v_max": 100}
_ACTION_NOISE_TYPES = ("normal", "ornstein-uhlenbeck")
_NOISE_TYPES = (*_ACTION_NOISE_TYPES, "adaptive-param", "adaptive-param-normal", "adaptive-param-ornstein-uhlenbeck")


# ---- Finding the entry


def shipped(algo: str) -> str:
    """Give the path of this package's config for an id: in the wheel, or at the top of a checkout."""
    folder = Path(__file__).with_name("configs")
    if not folder.is_dir():
        folder = Path(__file__).parents[2] / "zoo_configs"
    return str(folder / f"{algo}.yml")


def is_shipped(config: str, algo: str) -> bool:
    """Whether a config is this package's own for an id, or an unchanged copy of it."""
    return os.path.isfile(config) and filecmp.cmp(config, shipped(algo), shallow=False)


def entry_for(config: str, env_id: str, is_atari: bool) -> Entry:
    """Give a copy of the entry for an environment: its own, else ``atari`` for an Atari game, else ``default``.

    :param config: The path of a YAML or Python file, or the name of a module.
    """
    entries = _read_entries(config)
    wanted = [env_id, "atari", "default"] if is_atari else [env_id, "default"]
    name = next((name for name in wanted if name in entries), None)
    if name is None:
        raise ValueError(f"{config} has no entry `{'` or `'.join(wanted)}`.{nearest(env_id, map(str, entries))}")
    entry = entries[name]
    if not isinstance(entry, dict):
        raise ValueError(f"The entry `{name}` in {config} must hold indented `name: value` lines")
    print(f"Using the entry `{name}` of {config}")
    if _is_yaml(config):
        entry = yaml_files.unquoted(entry)
    return keywords(entry)


def _is_yaml(config: str) -> bool:
    return config.lower().endswith((".yml", ".yaml"))


def _read_entries(config: str) -> dict[str, object]:
    if _is_yaml(config):
        entries = yaml_files.read(config)
    elif config.endswith(".py"):
        entries = runpy.run_path(config, run_name=_importable_name(config)).get("hyperparams")
    elif os.path.isfile(config) or os.path.dirname(config):
        raise ValueError(f"A config is a .yml, .yaml or .py file or the name of a module, not {config}")
    else:
        entries = getattr(importlib.import_module(config), "hyperparams", None)
    if not isinstance(entries, dict):
        raise ValueError(f"{config} must map environment ids to hyperparameters (in Python, as `hyperparams`)")
    return entries


def _importable_name(path: str) -> str | None:
    """Give the module name under which a file can be imported, if there is one.

    A run saves the config's classes under that name, so that ``--gym-packages`` can find them later.
    """
    name = Path(path).stem
    if not name.isidentifier():
        return None
    spec = find_spec(name)
    if spec and spec.origin and Path(spec.origin).resolve() == Path(path).resolve():
        return name
    return None


def without_conflicts(entry: Entry, given: Entry, algorithm: type[BaseAlgorithm], loads_model: bool) -> Entry:
    """Adapt one of this package's own entries to the command line, whose user has not written it.

    A loaded model keeps its own networks. ``auto_scale`` is turned off if the user scales in another way.

    :param given: The settings of ``--hyperparams``.
    :param loads_model: Whether a saved model is trained further.
    """
    if loads_model:
        return {name: value for name, value in entry.items() if name not in _NETWORK_SETTINGS}
    normalizes = given.get("normalize") not in (None, "None") and _checked_normalize(given["normalize"])
    gives_support = "v_min" in given or "v_max" in given
    scales_by_hand = normalizes or "VecNormalize" in str(given.get("vec_env_wrapper")) or gives_support
    if not entry.get("auto_scale"):
        return entry
    if not scales_by_hand and cleaned("auto_scale", given.get("auto_scale")) is not False:
        return entry

    entry = {**entry, "auto_scale": False}
    if issubclass(algorithm, SAC) and not gives_support:  # As in `auto`: atoms need a range to lie in.
        entry.pop("n_atoms", None)
    if issubclass(algorithm, C51):
        entry.update(_FALLBACK_SUPPORT)
    return entry


# ---- The entry as it is saved


def tidied(entry: Entry, algorithm: type[BaseAlgorithm]) -> Entry:
    """Check an entry, and give a copy in the form that the zoo's other verbs expect to find saved."""
    for name, command_flag in _SET_BY_FLAG.items():
        if name in entry:
            raise ValueError(f"`{name}` is not set in a config: pass {command_flag}")
    check_names(algorithm, map(str, entry), also=(*ZOO_KEYS, "policy"))
    entry = _without_unset_keys(entry)
    for name in ("policy", "n_timesteps"):
        if entry.get(name) is None:
            raise ValueError(f"The config lacks `{name}`. Add it to the entry, or pass it with --hyperparams.")

    entry.update(_checked_counts(entry))
    if entry.get("offline_updates") and (entry.get("demonstrations") is None or algorithm is NAF):
        raise ValueError("`offline_updates` needs `demonstrations`, and an off-policy id other than `naf`")
    if "gamma" in entry:
        gamma = cleaned("gamma", entry["gamma"])
        if not callable(gamma):  # A schedule is saved as it was typed.
            entry["gamma"] = gamma
    if "normalize" in entry:
        entry["normalize"] = _checked_normalize(entry["normalize"])
    if entry.get("frame_stack", 1) > 1 and normalizes_observations(entry) and issubclass(algorithm, OffPolicyAlgorithm):
        raise ValueError(
            "A replay buffer cannot store frames that are stacked after `normalize`. In place of `frame_stack`, use "
            f"env_wrapper: [gymnasium.wrappers.FrameStackObservation: {{stack_size: {entry['frame_stack']}}}]"
        )
    if "env_kwargs" in entry:
        entry["env_kwargs"] = checked("env_kwargs", entry["env_kwargs"], keywords)
    _check_policy_name(entry["policy"], algorithm)
    return entry


def _without_unset_keys(entry: Entry) -> Entry:
    """Copy an entry with the text "None" read as None, and without the keys for which None means "not set"."""
    kept = {}
    for name, value in entry.items():
        if isinstance(value, str) and value == "None":
            value = None
        if value is None and (name in ZOO_KEYS or name in _EXPRESSION_KEYS):
            continue
        kept[name] = value
    return kept


def _checked_counts(entry: Entry) -> dict[str, int]:
    """Give those of the zoo's keys that are counts, as whole numbers."""
    checks = {"offline_updates": integer(0), "n_envs": integer(1, MAX_ENVS), "frame_stack": integer(1)}
    counts = {name: checked(name, entry[name], check) for name, check in checks.items() if name in entry}
    fewest_steps = 0 if counts.get("offline_updates") else 1
    counts["n_timesteps"] = checked("n_timesteps", entry["n_timesteps"], integer(fewest_steps))
    return counts


def _check_policy_name(policy: object, algorithm: type[BaseAlgorithm]) -> None:
    known = list(algorithm.policy_aliases)
    if isinstance(policy, str) and "." not in policy and policy not in known:
        raise ValueError(f"`policy` must be {', '.join(known)} or module.name, not {policy!r}.{nearest(policy, known)}")


def _checked_normalize(value: object) -> bool | dict[str, object]:
    """Give ``normalize`` in a form that the zoo's verbs all read alike: a boolean, or a dict that is not empty."""
    if str(value).strip().lower() not in ("true", "false"):
        value = evaluated("normalize", value)
    if not isinstance(value, dict):
        try:
            return flag(value)
        except ValueError:
            raise ValueError(f"`normalize` must be True, False or a dict, not {value!r:.200}") from None
    known = list(inspect.signature(VecNormalize).parameters)[1:]  # The first is the environment.
    for name in value:
        if name not in known:
            raise ValueError(f"`normalize` has no setting `{name}`.{nearest(str(name), known)}")
    return value or True


def normalizes_observations(entry: Entry) -> bool:
    """Whether a tidied entry has ``VecNormalize`` change the observations, and not only the rewards."""
    normalize = entry.get("normalize")
    if isinstance(normalize, dict):
        return bool(normalize.get("norm_obs", True))
    return bool(normalize)


# ---- The entry as the constructor takes it


def as_arguments(entry: Entry, declared: Mapping[str, Setting] = DECLARED) -> Entry:
    """Copy a tidied entry with its text evaluated, its names imported and its values checked.

    :param declared: The settings of the algorithm that the entry is for.
    """
    entry = keywords(entry)
    for name in _EXPRESSION_KEYS:
        if name in entry:
            entry[name] = evaluated(name, entry[name])
    for name in _DOTTED_NAME_KEYS:
        if name in entry:
            entry[name] = resolve(name, entry[name])
    for name in ("env_wrapper", "vec_env_wrapper", "callback"):
        if name in entry:
            _check_importable(name, entry[name])
    _split_noise_type(entry)
    for name in entry.keys() & declared.keys():  # Now, and not in the first trial of a search.
        checked(name, entry[name], declared[name].check)
    return entry


def evaluated(name: str, value: object) -> Any:
    """Evaluate the text of the key ``name`` as Python, with the names in scope that the zoo would have.

    Other values stay as they are, except that the classes in a dict of ``policy_kwargs`` are evaluated.
    """
    if name == "policy_kwargs" and isinstance(value, dict):
        class_keys = value.keys() & {"activation_fn", "optimizer_class", "features_extractor_class"}
        return {**value, **{key: evaluated(key, value[key]) for key in class_keys}}
    if not isinstance(value, str):
        return value
    scope = dict(vars(exp_manager))
    try:
        return eval(value, scope)
    except Exception as error:
        hint = nearest(error.name or "", scope) if isinstance(error, NameError) else nearest_attribute(error)
        raise ValueError(f"`{name}`: cannot evaluate {value!r}: {error}.{hint}") from error


def _check_importable(key: str, value: object) -> None:
    """Raise a clear error for a wrapper or callback that cannot be imported. The zoo imports them again itself.

    :param value: A name, a dict from a name to its arguments, or a list of either.
    """
    items = value if isinstance(value, list) else [value]
    for item in items:
        name = next(iter(item), None) if isinstance(item, dict) else item
        resolve(key, name, get_class_by_name)


def _split_noise_type(entry: Entry) -> None:
    """In place, turn an ``adaptive-param`` noise type into ``param_noise``, and leave any action noise to the zoo."""
    noise_type = entry.pop("noise_type", None)
    std = entry.pop("noise_std", None)
    if noise_type is None:
        if std is not None:
            raise ValueError("`noise_std` does nothing without `noise_type`")
        return
    noise_type = str(noise_type).strip()
    if noise_type not in _NOISE_TYPES:
        hint = nearest(noise_type, _NOISE_TYPES)
        raise ValueError(f"`noise_type` must be one of {', '.join(_NOISE_TYPES)}, not {noise_type!r}.{hint}")
    if noise_type.startswith("adaptive-param"):
        entry["param_noise"] = True
        entry.setdefault("param_noise_distance", std)
    if noise_type.endswith(_ACTION_NOISE_TYPES):
        entry["noise_type"] = noise_type.removeprefix("adaptive-param-")
        entry["noise_std"] = checked("noise_std", std, number(0))
