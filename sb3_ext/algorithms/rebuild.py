"""From a model file to a model, or to an expert."""

import difflib
import math
import os
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import logger
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_normalize
from torch.overrides import TorchFunctionMode

from sb3_ext._checks import keywords
from sb3_ext._random import globals_kept
from sb3_ext._spaces import map_observations
from sb3_ext.algorithms import offline
from sb3_ext.algorithms.inspection import (
    ALGORITHMS,
    built_in_class,
    check_names,
    normalizer_of,
    option_names,
)
from sb3_ext.exploration.expert import Expert
from sb3_ext.saving import buffer_files, classes, hub, normalization, state_keys, stock
from sb3_ext.saving.archive import FileError, Source
from sb3_ext.saving.codec import Decoder, Encoder, NotData
from sb3_ext.saving.model_files import VARIABLES, ModelFile, log_folder, named_as_in

# A layer may be built twice over (then replaced, or made noisy), so building may take more than the weights do.
_BUILD_FACTOR = 4
_BUILD_ALLOWANCE = 2**24
MAX_TENSORS = 20_000
# Never taken from a file as data: each names something to import, open or write to.
_NEVER_DATA = ("env", "expert", "device", "_parts")
_CLASSES_FOR_TRAINING = ("explorer", "action_noise", "replay_buffer_class", "replay_buffer", "rollout_buffer_class")
_NOT_ARGUMENTS = ("policy_class", "observation_space", "action_space")


@dataclass
class Request:
    """The arguments of ``load``."""

    env: Any
    device: th.device | str
    custom_objects: dict[str, Any]
    force_reset: bool
    allow_pickle: bool
    overrides: dict[str, Any]
    # SB3's scripts load a model without its environment, and then give it observations from their own VecNormalize.
    is_drop_in: bool = True


class _Budget(TorchFunctionMode):
    """Stops a file's settings from building networks far larger than the weights that it holds."""

    def __init__(self, file: ModelFile):
        super().__init__()
        self.name, self.tensors = file.name, 0
        self.entries = _BUILD_FACTOR * file.zip.getinfo("policy.pth").file_size // 4 + _BUILD_ALLOWANCE

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.empty and args:
            self.entries -= math.prod(args[0] if isinstance(args[0], tuple | list) else args)
            self.tensors += 1
            if self.entries < 0 or self.tensors > MAX_TENSORS:
                raise FileError(f"{self.name} is damaged: its settings describe a network too large for its weights")
        return function(*args, **(kwargs or {}))


def local(source: Source) -> Source:
    return hub.download(source) if isinstance(source, str) and source.startswith("hf://") else source


def any_model_from(file: ModelFile, env: Any, allow_pickle: bool, overrides: dict[str, Any]) -> Any:
    """As the class that saved it."""
    cls = ALGORITHMS.get(file.algorithm)
    if cls is None:
        raise FileError(f"{file.name} was saved by {file.algorithm}. sb3_ext opens {', '.join(ALGORITHMS)}.")
    if file.header is not None and "subclass" in file.header:
        with file.reading():
            short = f"{file.header['subclass']!s:.100}"
            try:
                cls = classes.find(str(file.header.get("class", short)), cls, may_import=allow_pickle)
            except classes.MissingClass as error:
                raise FileError(
                    f"{file.name} was saved by {short}, a subclass of {cls.__name__}: {error}, "
                    f"or open it with `{cls.__name__}.load` if it acts the same."
                ) from None
    device, force_reset = overrides.pop("device", "auto"), overrides.pop("force_reset", True)
    custom_objects = overrides.pop("custom_objects", None) or {}
    request = Request(env, device, custom_objects, force_reset, allow_pickle, overrides, is_drop_in=False)
    return model_from(file, cls, request)


def make_expert(source: Any, observation_space: gym.Space, action_space: gym.Space, device: Any = "auto") -> Expert:
    """From a function, an object with ``predict`` or the path of a saved model."""
    name = getattr(source, "__qualname__", type(source).__name__)
    if isinstance(source, str | os.PathLike):
        name, source = os.fspath(source), _saved_expert(source, observation_space, action_space, device)
    return Expert(source, observation_space, action_space, name, normalizer_of(source))


def _saved_expert(source: Source, observation_space: gym.Space, action_space: gym.Space, device: Any) -> Any:
    overrides: dict[str, Any] = {"device": device}
    with ModelFile(local(source)) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not recover")  # Those settings only matter to further training.
        if file.is_stock:
            overrides.update(observation_space=observation_space, action_space=action_space)
        elif file.algorithm in ALGORITHMS:  # What only training needs gives way to the defaults.
            blank = ALGORITHMS[file.algorithm]("MlpPolicy", None, _init_setup_model=False)
            unneeded = {*file.pickled_entries, *_CLASSES_FOR_TRAINING} - {*_NOT_ARGUMENTS, "policy_kwargs"}
            overrides["custom_objects"] = {name: getattr(blank, name, None) for name in unneeded}
        model = any_model_from(file, None, False, overrides)
    if model.observation_space.shape != observation_space.shape:
        raise ValueError(f"The expert `{source}` observes {model.observation_space}, not {observation_space}")
    return model


@globals_kept()
def model_from(file: ModelFile, cls: Any, request: Request) -> Any:
    is_td3_too = file.is_stock and file.algorithm == "DDPG" and built_in_class(cls).__name__ == "TD3"  # As in SB3.
    if file.algorithm != built_in_class(cls).__name__ and not is_td3_too:
        raise FileError(
            f"{file.name} was saved by {file.algorithm}, not by {cls.__name__}. "
            "Load it with that class, or with `sb3_ext.load`, which finds the class."
        )
    if not isinstance(request.custom_objects, dict):
        raise ValueError("`custom_objects` must be a dict or None")
    given = {name: value for name, value in request.custom_objects.items() if name in file.entries}
    given.update(request.overrides)
    env = None if request.env is None else cls._wrap_env(maybe_make_env(request.env, 0), 0)
    if not request.force_reset and isinstance(request.env, gym.Env) and not is_wrapped(request.env, Monitor):
        env.unwrapped.envs[0].needs_reset = False  # type: ignore[union-attr]  # The new Monitor joins mid-episode.
    model = cls(policy="MlpPolicy", env=None, device=request.device, _init_setup_model=False)
    _check_overrides(model, file, request)

    lost: list[str] = []
    weights = file.state_dict("policy")
    if file.is_stock:
        importer = stock.Importer(file, model, env, given, request.allow_pickle, lost)
        data = importer.attributes(weights, never_saved=model._excluded_save_params())
        _check_normalized(file, (data | given).get("observation_space"), env, request.is_drop_in)
    else:
        data = _attributes(file, model, given, request.allow_pickle)
    if "tensorboard_log" not in given:
        _keep_log_folder(file, data, request)
    if hasattr(model, "auto_scale"):
        data.setdefault("auto_scale", False)  # It was trained without, whatever the class's default is now.
    saved_optimizer = _optimizer_class(data.get("policy_kwargs"))
    with file.reading("data"):
        states = _apply(model, data, given)
        model._parts.set_state(states)  # Settings are checked against what the run had.
    with file.reading("_normalization"):
        if model._normalization is not None:
            normalization.checked(model._normalization)
    if env is not None:
        _attach(model, env, request.force_reset)
    elif model.env is not None:  # Saved with `include=["env"]`.
        model._vec_normalize_env = unwrap_vec_normalize(model.env)

    try:
        # A user's class may build what it likes, such as a large stock network of which it keeps the front.
        with nullcontext() if _has_own_networks(model) else _Budget(file):
            model._setup_model()
    except (ValueError, OSError):
        raise
    except Exception:
        with file.reading("data"):
            raise
    with file.reading("data"):
        model._parts.set_state(states)  # Setting up seeded the generators and made the explorer.
        if (seed := model.seed) is not None and model.num_timesteps and "seed" not in given:
            # With its first seed, a run that goes on would meet the same episodes and noise again after each load.
            entropy = [seed, model.num_timesteps, model._episode_num, model._n_updates]
            BaseAlgorithm.set_random_seed(model, seed := int(np.random.default_rng(entropy).integers(2**31)))
        model._parts.generators.seed_next_run(seed, uses_cuda=model.device.type == "cuda")
    if _holds_buffer(file) and "replay_buffer" not in given:  # Saved with `include=["replay_buffer"]`.
        empty = model._empty_buffer()
        model.replay_buffer = buffer_files.from_data(file.entries["replay_buffer"], file, empty, request.allow_pickle)
        vars(model.replay_buffer).update({name: vars(empty)[name] for name in vars(empty).keys() & {"device", "env"}})
    _load_tensors(
        file,
        model,
        weights,
        lost,
        keeps_optimizer=_optimizer_class(model.policy_kwargs, saved_optimizer) is saved_optimizer,
    )
    for name in model._get_torch_save_params()[0]:  # Loading a state puts its settings back.
        for group in getattr(recursive_getattr(model, name), "param_groups", []):
            group.update((given.get("policy_kwargs") or {}).get("optimizer_kwargs") or {})
    if lost:
        advice = "" if request.allow_pickle else " If you trust the file, `allow_pickle=True` may recover more."
        warnings.warn(
            f"Could not recover from {file.name}: {'; '.join(lost)}. None of this changes its actions.{advice}",
            stacklevel=4,
        )
    return model


def _check_overrides(model: Any, file: ModelFile, request: Request) -> None:
    cls = type(model)
    added = set(dir(cls)) - set(dir(built_in_class(cls)))
    known = {*option_names(cls), *vars(model), *file.entries, *_NOT_ARGUMENTS, *added}
    check_names(cls, request.overrides, also=known)
    # As in SB3, `custom_objects` may have entries for other algorithms and versions.
    for name in request.custom_objects.keys() - known - {"lr_schedule", "exploration_schedule"}:
        for meant in difflib.get_close_matches(name, file.entries, n=1, cutoff=0.9):
            raise TypeError(f"{file.name} has no entry `{name}` for `custom_objects`. Did you mean `{meant}`?")


def _check_normalized(file: ModelFile, space: Any, env: Any, is_drop_in: bool) -> None:
    """For a file of SB3's, which lacks the statistics that would let ``predict`` tell raw observations."""
    if (env is None or unwrap_vec_normalize(env) is None) and stock.shows_vec_normalize(file, space):
        text = f"{file.name} was trained under VecNormalize, whose statistics SB3 keeps in another file."
        if env is not None or not is_drop_in:
            raise FileError(f"{text} Pass an `env` that is wrapped with them: `VecNormalize.load(path, env)`.")
        warnings.warn(f"{text} Give `predict` only observations that are normalised with them.", stacklevel=5)


def _keep_log_folder(file: ModelFile, data: dict[str, Any], request: Request) -> None:
    """A file that is not trusted must not choose where the program writes."""
    saved = data.get("tensorboard_log")
    if not request.allow_pickle:
        data["tensorboard_log"] = None if logger.SummaryWriter is None else log_folder(saved)
    had_one = saved is not None or (file.header or {}).get("had_tensorboard_log")
    if had_one and data.get("tensorboard_log") is None and request.env is not None and logger.SummaryWriter is not None:
        warnings.warn(
            f"The `tensorboard_log` of {file.name} was outside the current folder, and is not kept. "
            "Pass `tensorboard_log=` to go on logging.",
            stacklevel=5,
        )


def _has_own_networks(model: Any) -> bool:
    """Naming one of torch's or SB3's classes must not free a file from the budget."""
    try:
        (encoder := Encoder(names_classes=True)).encode([model.policy_class, model.policy_kwargs], "policy_kwargs")
    except NotData:
        return True
    return any(map(classes.is_own, encoder.named))


def _holds_buffer(file: ModelFile) -> bool:
    return not file.is_stock and "replay_buffer" not in file.pickled_entries and bool(file.entries.get("replay_buffer"))


def _attributes(file: ModelFile, model: Any, given: dict[str, Any], allow_pickle: bool) -> dict[str, Any]:
    pickled = sorted(file.pickled_entries - given.keys())
    if pickled and not allow_pickle:
        raise FileError(
            f"{file.name} needs pickle for {', '.join(f'`{name:.80}`' for name in pickled[:20])}, and unpickling can "
            f"run any code. Pass `allow_pickle=True` if you trust the file, or override: `{pickled[0]:.80}=...`."
        )
    decoder, data = Decoder(file.array, partial(classes.find, may_import=allow_pickle)), {}
    # Of what `include=` adds, a file is believed only in what the user's own class left out, and in transitions.
    unread = {*_NEVER_DATA, "replay_buffer", *file.pickled_entries, *given}
    unread |= set() if allow_pickle else set(built_in_class(type(model))._excluded_save_params(model))
    for name, entry in file.entries.items():
        with file.reading(name):
            if name in pickled:
                data[name] = file.unpickle(name)
            elif name == "policy_kwargs" and name in given.keys() - file.pickled_entries and isinstance(entry, dict):
                data[name] = _overridden_keywords(entry, keywords(given[name]), decoder)
            elif name == "demonstrations" and name not in given:
                data[name] = arrays if isinstance(arrays := decoder.decode(entry), dict) else None  # Never a path.
            elif name not in unread:
                if not _may_set(type(model), name):
                    raise ValueError("that is not an attribute that a file may set")
                data[name] = decoder.decode(entry, name)
    with file.reading("data"):
        for name in ("policy_class", "observation_space", "action_space", "n_envs"):
            data[name] = given[name] if name in given else data[name]
    return data


def _overridden_keywords(entry: dict[str, Any], given: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
    """The file's ``policy_kwargs``. The program need not have a class that it replaces."""
    stored = dict.fromkeys(entry)
    for key, value in entry.items():
        with suppress(*([classes.MissingClass] if key in given else [])):
            stored |= decoder.decode({key: value}, "policy_kwargs")
    return stored


def _optimizer_class(policy_kwargs: Any, default: Any = th.optim.Adam) -> Any:
    return policy_kwargs.get("optimizer_class", default) if isinstance(policy_kwargs, dict) else default


def _may_set(cls: type, name: str) -> bool:
    """Not a method or a property, nor anything that our class has but a default for a plain value."""
    member, ours = getattr(cls, name, None), getattr(built_in_class(cls), name, None)
    is_code = callable(member) or hasattr(member, "__get__") or name.startswith("__")
    return not is_code and isinstance(ours, int | float | None)


def _apply(model: Any, data: dict[str, Any], given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Set the attributes, and return the state of the parts."""
    stored = data.get("policy_kwargs")
    if "n_quantiles" in given and isinstance(stored, dict):
        stored.pop("n_quantiles", None)
    entries = data | given
    if "policy_kwargs" in given and isinstance(stored, dict):
        # Merged, since the stored ones include what the algorithm added itself. The weights must still fit.
        entries["policy_kwargs"] = {**stored, **keywords(given["policy_kwargs"])}
    states = state_keys.take_states(entries)
    if "seed" in given:
        states.pop("generators", None)
    vars(model).update(entries)
    return states


def _attach(model: Any, env: Any, force_reset: bool) -> None:
    same_count = env.num_envs == model.n_envs
    if model._normalization is not None:
        env = normalization.attach(env, model._normalization, force_reset or not same_count)
    if "_is_space_inferred" in vars(model):
        env = offline.meet(model, env)
    check_for_correct_spaces(env, model.observation_space, model.action_space)
    model.env, model.n_envs, model._normalization = env, env.num_envs, None
    model._vec_normalize_env = unwrap_vec_normalize(env)
    if force_reset or not same_count:
        model._last_obs = None
    elif model._last_obs is not None and isinstance(env, VecTransposeImage) and not env.skip:
        # A file keeps no memory layout, and convolutions round differently in each.
        model._last_obs = map_observations(_as_transposed, model._last_obs, env.observation_space)


def _as_transposed(array: np.ndarray, space: gym.Space) -> np.ndarray:
    """With the collector's copy, which gives a single channel another stride."""
    return np.array(array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)) if is_image_space(space) else array


def _load_tensors(file: ModelFile, model: Any, weights: Any, lost: list[str], keeps_optimizer: bool) -> None:
    state_dicts, variables = model._get_torch_save_params()
    try:
        model.policy.load_state_dict(named_as_in(model.policy, weights))
    except Exception as error:
        raise FileError(
            f"The weights in {file.name} do not fit its settings, spaces or overrides: {error!s:.600}"
        ) from None
    for name in state_dicts:
        if name == "policy" or ("optimizer" in name and not keeps_optimizer):
            continue
        try:
            with file.reading(f"{name}.pth"):
                _load_state(recursive_getattr(model, name), file.state_dict(name), file.is_stock)
        except FileError:
            if not file.is_stock:
                raise
            lost.append(f"the state of `{name}` (it starts afresh)")
    for name, value in (file.state_dict(VARIABLES) if variables else {}).items():
        if name in variables and value is not None:
            recursive_setattr(model, f"{name}.data", value.data.to(model.device))
    if model.use_sde:
        with file.reading("use_sde"):
            model.policy.reset_noise()


def _load_state(holder: Any, state: dict[str, Any], quietly: bool) -> None:
    if isinstance(holder, th.optim.Optimizer):
        parameters = [parameter for group in holder.param_groups for parameter in group["params"]]
        first = state["param_groups"][0]
        if len(first["params"]) == 2 * len(parameters):
            if not quietly:
                warnings.warn("The saved optimiser also held the target network, which is left out.", stacklevel=5)
            first["params"] = first["params"][: len(parameters)]
        if missing := {"lr", "eps", "betas", "alpha", "momentum"} & holder.defaults.keys() - first.keys():
            raise ValueError(f"it is the state of another optimiser, without {sorted(missing)}")
        keys = [key for group in state["param_groups"] for key in group["params"]]
        # Compiled optimiser steps trust these sizes and layouts.
        for key, parameter in zip(keys, parameters, strict=True):
            moments = state["state"].get(key, {})
            for name in moments.keys() & {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg"}:
                if moments[name].shape != parameter.shape:
                    raise ValueError("its moments do not have the shapes of the weights")
                moments[name] = moments[name].contiguous()
    holder.load_state_dict(state)
