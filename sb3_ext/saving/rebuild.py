"""From an open model file to a model."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from torch.overrides import TorchFunctionMode

from sb3_ext._checks import keywords, nearest
from sb3_ext.saving import normalization, stock
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import VARIABLES, ModelFile

# A layer may be built twice over (then replaced, or made noisy), so building may take more than the weights do.
_BUILD_FACTOR = 4
_BUILD_ALLOWANCE = 2**24
MAX_TENSORS = 20_000
# Never taken from a file as data: each names something to import, open or write to.
_NEVER_DATA = ("env", "expert", "demonstrations", "device")


@dataclass
class Request:
    """The arguments of ``load``."""

    env: Any
    device: th.device | str
    custom_objects: dict[str, Any]
    force_reset: bool
    allow_pickle: bool
    overrides: dict[str, Any]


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


def model_from(file: ModelFile, cls: Any, request: Request) -> Any:
    if file.algorithm != cls._built_in_class().__name__:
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
    for name in request.overrides:
        if not hasattr(model, name) and name not in file.entries and name not in cls._option_names():
            warnings.warn(f"{cls.__name__} has no argument `{name}`.{nearest(name, cls._option_names())}", stacklevel=3)

    lost: list[str] = []
    weights = file.state_dict("policy")
    if file.is_stock:
        data = stock.Importer(file, model, env, given, request.allow_pickle, lost).attributes(weights)
    else:
        data = _attributes(file, model, given, request.allow_pickle)
    saved_optimizer = _optimizer_class(data.get("policy_kwargs"))
    _apply(model, data, given)
    if env is not None:
        _attach(model, env, request.force_reset)
    elif model.env is not None:  # Saved with `include=["env"]`.
        model._vec_normalize_env = unwrap_vec_normalize(model.env)

    try:
        with _Budget(file):
            model._setup_model()
    except (ValueError, OSError):
        raise
    except Exception:
        with file.reading("data"):
            raise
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
        warnings.warn(
            f"Could not recover from {file.name}: {'; '.join(lost)}. None of this changes its actions.", stacklevel=3
        )
    return model


def _attributes(file: ModelFile, model: Any, given: dict[str, Any], allow_pickle: bool) -> dict[str, Any]:
    pickled = sorted(file.pickled_entries - given.keys())
    if pickled and not allow_pickle:
        raise FileError(
            f"{file.name} needs pickle for {', '.join(f'`{name:.80}`' for name in pickled[:20])}, and unpickling can "
            f"run any code. Pass `allow_pickle=True` if you trust the file, or override: `{pickled[0]:.80}=...`."
        )
    decoder, data = Decoder(file.array), {}
    for name, entry in file.entries.items():
        if name in pickled:
            with file.reading(name):
                data[name] = file.unpickle(name)
        elif name not in file.pickled_entries and name not in _NEVER_DATA:
            with file.reading(name):
                member = getattr(type(model), name, None)
                if (
                    callable(member)
                    or hasattr(member, "__get__")
                    or name.startswith("__")
                    or _is_class_setting(model, name)
                ):
                    raise ValueError("that is not an attribute that a file may set")
                data[name] = decoder.decode(entry)
    with file.reading("data"):
        for name in ("policy_class", "observation_space", "action_space", "n_envs"):
            data[name] = given[name] if name in given else data[name]
    if not allow_pickle:
        data["tensorboard_log"] = None  # A folder of the file's choosing.
        for name in set(model._excluded_save_params()) & data.keys():
            del data[name]
    return data


def _optimizer_class(policy_kwargs: Any, default: Any = th.optim.Adam) -> Any:
    return policy_kwargs.get("optimizer_class", default) if isinstance(policy_kwargs, dict) else default


def _is_class_setting(model: Any, name: str) -> bool:
    annotations = (vars(parent).get("__annotations__", {}) for parent in type(model).__mro__)
    return any("ClassVar" in str(table.get(name)) for table in annotations)


def _apply(model: Any, data: dict[str, Any], given: dict[str, Any]) -> None:
    if "seed" in given:
        data.pop("_global_generators", None)
        if isinstance(data.get("_resumable"), dict):
            data["_resumable"].pop("generators", None)
    stored = data.get("policy_kwargs")
    if "n_quantiles" in given and isinstance(stored, dict):
        stored.pop("n_quantiles", None)
    if "policy_kwargs" in given and isinstance(stored, dict):
        # Merged, since the stored ones include what the algorithm added itself. The weights must still fit.
        given = {**given, "policy_kwargs": {**stored, **keywords(given["policy_kwargs"])}}
    vars(model).update(data)
    vars(model).update(given)


def _attach(model: Any, env: Any, force_reset: bool) -> None:
    same_count = env.num_envs == model.n_envs
    if model._normalization is not None:
        env = normalization.attach(env, model._normalization, force_reset or not same_count)
    check_for_correct_spaces(env, model.observation_space, model.action_space)
    model.env, model.n_envs, model._normalization = env, env.num_envs, None
    model._vec_normalize_env = unwrap_vec_normalize(env)
    if force_reset or not same_count:
        model._last_obs = None


def _load_tensors(file: ModelFile, model: Any, weights: Any, lost: list[str], keeps_optimizer: bool) -> None:
    state_dicts, variables = model._get_torch_save_params()
    try:
        model.policy.load_state_dict(weights)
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
