"""From a model file to a model, or to an expert."""

import copy
import difflib
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common import logger
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize
from torch.overrides import TorchFunctionMode

from sb3_ext.envs.observations import map_observations
from sb3_ext.loading import hub, sb3_files
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.registry import ALGORITHMS, built_in_class, check_names, option_names, registered_class, setting_names
from sb3_ext.saving import buffer_files, classes, state_keys
from sb3_ext.saving.archive import FileError, Source
from sb3_ext.saving.codec import Decoder, Encoder, NotData
from sb3_ext.saving.model_files import VARIABLES, ModelFile, log_folder, named_as_in
from sb3_ext.settings import is_unchanged
from sb3_ext.training import offline
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.off_policy import Trainer
from sb3_ext.training.views import View, attributes_of, set_attributes
from sb3_ext.utils.checks import Keywords, checked, flag, keywords, optional
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_user_class

# A layer may be built twice over (then replaced, or made noisy), so building may take more than the weights do.
_BUILD_FACTOR = 4
_BUILD_ALLOWANCE = 2**24
MAX_TENSORS = 20_000
# Never taken from a file as data: each names something to import, open or write to.
_NEVER_DATA = ("env", "expert", "device", "_trainer")
CLASSES_FOR_TRAINING = ("explorer", "action_noise", "replay_buffer_class", "replay_buffer", "rollout_buffer_class")
_AUTO_CHOSE_CPU = "_auto_chose_cpu"
NOT_ARGUMENTS = ("policy_class", "observation_space", "action_space")


@dataclass
class LoadOptions:
    """The arguments of ``load``."""

    env: GymEnv | str | None
    device: th.device | str
    custom_objects: Keywords
    force_reset: bool
    allow_pickle: bool
    normalize: bool | None
    overrides: Keywords
    # SB3's scripts load a model without its environment, and then give it observations from their own VecNormalize.
    is_drop_in: bool = True


class _Budget(TorchFunctionMode):
    """Stops a file's settings from building networks far larger than the weights that it holds."""

    def __init__(self, file: ModelFile):
        super().__init__()
        self.name, self.tensors = file.name, 0
        self.entries = _BUILD_FACTOR * file.zip.getinfo("policy.pth").file_size // 4 + _BUILD_ALLOWANCE

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: Keywords | None = None
    ) -> object:
        if function is th.empty and args:
            self.entries -= math.prod(args[0] if isinstance(args[0], tuple | list) else args)
            self.tensors += 1
            if self.entries < 0 or self.tensors > MAX_TENSORS:
                raise FileError(f"{self.name} is damaged: its settings describe a network too large for its weights")
        return function(*args, **(kwargs or {}))


def local(source: Source) -> Source:
    return hub.download(source) if isinstance(source, str) and source.startswith("hf://") else source


def any_model_from(
    file: ModelFile, env: GymEnv | str | None, allow_pickle: bool, overrides: Keywords, normalize: bool | None = None
) -> Any:
    """As the class that saved it."""
    cls: Any = ALGORITHMS.get(file.algorithm)
    if cls is None:
        raise FileError(
            f"{file.name} was saved by {file.algorithm}. sb3_ext opens {', '.join(ALGORITHMS)}, "
            "and any other algorithm once the module that registers it is imported."
        )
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
    options = LoadOptions(
        env, device, custom_objects, force_reset, allow_pickle, normalize, overrides, is_drop_in=False
    )
    return cls._from_file(file, options)


class Loader:
    """The stages of a load, in their order. The model's class sets it up in between."""

    def __init__(self, file: ModelFile, cls: type, options: LoadOptions):
        name = registered_class(cls).__name__
        is_td3_too = file.is_stock and file.algorithm == "DDPG" and name == "TD3"  # As in SB3.
        if file.algorithm != name and not is_td3_too:
            raise FileError(
                f"{file.name} was saved by {file.algorithm}, not by {cls.__name__}. "
                "Load it with that class, or with `sb3_ext.load`, which finds the class."
            )
        if not isinstance(options.custom_objects, dict):
            raise ValueError("`custom_objects` must be a dict or None")
        self.file, self.options = file, options
        self.given = {name: value for name, value in options.custom_objects.items() if name in file.entries}
        self.given.update(options.overrides)
        self.lost: list[str] = []

    def device(self) -> th.device | str:
        """The caller's choice. Without one, a model that ``auto`` put on the CPU goes back there."""
        if self.options.device == "auto" and self.file.entries.get(_AUTO_CHOSE_CPU) is True:
            return "cpu"
        return self.options.device

    def set_attributes(self, model: Any, env: VecEnv | None, never_saved: list[str], untrusted: list[str]) -> None:
        """Of a model that is not set up.

        :param untrusted: Entries that are read only with ``allow_pickle``.
        """
        file, options, given, trainer = self.file, self.options, self.given, model._trainer
        if not options.force_reset and isinstance(options.env, gym.Env) and not is_wrapped(options.env, Monitor):
            env.unwrapped.envs[0].needs_reset = False  # type: ignore[union-attr]  # The new Monitor joins mid-episode.
        _check_overrides(model, file, options)
        self.weights = file.state_dict("policy")
        if file.is_stock:
            vars(defaults := copy.copy(model)).update(attributes_of(model))
            importer = sb3_files.Importer(file, defaults, env, given, options.allow_pickle, self.lost)
            data = importer.attributes(self.weights, never_saved=never_saved)
            _check_normalized(file, (data | given).get("observation_space"), env, options.is_drop_in)
        else:
            data = _attributes(file, type(model), given, options.allow_pickle, untrusted)
        if "tensorboard_log" not in given:
            _keep_log_folder(file, data, options)
        if model.device.type != "cpu":  # The caller's choice has taken the place of `auto`'s.
            data.pop(_AUTO_CHOSE_CPU, None)
        if hasattr(model, "auto_scale"):
            data.setdefault("auto_scale", False)  # It was trained without, whatever the class's default is now.
        self.saved_optimizer = _optimizer_class(data.get("policy_kwargs"))
        with file.reading("data"):
            self.states = _apply(model, data, given)
            trainer.set_state(self.states)  # Settings are checked against what the run had.
        with file.reading("_normalization"):
            trainer.normalization.load(trainer.normalization.saved)
        if env is not None:
            _attach(trainer, env, options.force_reset)
        elif trainer.env is not None:  # Saved with `include=["env"]`.
            trainer.normalization.follow(trainer.env)

    @contextmanager
    def building(self, model: BaseAlgorithm) -> Iterator[None]:
        try:
            # A user's class may build what it likes, such as a large stock network of which it keeps the front.
            with nullcontext() if _has_own_networks(model) else _Budget(self.file):
                yield
        except (ValueError, OSError):
            raise
        except Exception:
            with self.file.reading("data"):
                raise

    def set_states(self, model: Any, state_dicts: list[str], variables: list[str]) -> None:
        """Of the trainer's parts, the networks and the optimisers."""
        file, given, allow_pickle, trainer = self.file, self.given, self.options.allow_pickle, model._trainer
        if "explorer" in given:  # The file's state is that of another explorer.
            self.states.get("behaviour", {}).pop("explorer_class", None)
        with file.reading("data"):
            trainer.set_state(self.states)  # Setting up seeded the generators and made the explorer.
            if (seed := model.seed) is not None and model.num_timesteps and "seed" not in given:
                # With its first seed, a run that goes on would meet the same episodes and noise again after each load.
                entropy = [seed, trainer.num_timesteps, trainer.n_episodes, trainer.n_updates]
                BaseAlgorithm.set_random_seed(model, seed := int(np.random.default_rng(entropy).integers(2**31)))
            trainer.generators.seed_next_run(seed, uses_cuda=model.device.type == "cuda")
        if _holds_buffer(file) and "replay_buffer" not in given:  # Saved with `include=["replay_buffer"]`.
            empty = trainer.empty_buffer()
            trainer.buffer = buffer_files.from_data(file.entries["replay_buffer"], file, empty, allow_pickle)
            vars(trainer.buffer).update({name: vars(empty)[name] for name in vars(empty).keys() & {"device", "env"}})
        self._load_tensors(model, state_dicts, variables)
        for name in state_dicts:  # Loading a state puts its settings back.
            for group in getattr(recursive_getattr(model, name), "param_groups", []):
                group.update((given.get("policy_kwargs") or {}).get("optimizer_kwargs") or {})
        if self.lost:
            advice = "" if allow_pickle else " If you trust the file, `allow_pickle=True` may recover more."
            warnings.warn(
                f"Could not recover from {file.name}: {'; '.join(self.lost)}. "
                f"None of this changes its actions.{advice}",
                stacklevel=4,
            )

    def changed_settings(self, model: BaseAlgorithm) -> list[str]:
        """The settings to which the caller gave other values than the file has."""
        given = [name for name in setting_names(type(model)) if name in self.given]
        return [name for name in given if not is_unchanged(getattr(model, name), self.file.entries.get(name))]

    def _load_tensors(self, model: BaseAlgorithm, state_dicts: list[str], variables: list[str]) -> None:
        file = self.file
        keeps_optimizer = _optimizer_class(model.policy_kwargs, self.saved_optimizer) is self.saved_optimizer
        try:
            model.policy.load_state_dict(named_as_in(model.policy, self.weights))
        except Exception as error:
            raise FileError(
                f"The weights in {file.name} do not fit its settings, spaces or overrides: {error!s:.600}"
            ) from None
        for name in state_dicts:
            is_new = name == "ent_coef_optimizer" and "ent_coef" in self.given and name not in file.state_dict_names()
            if name == "policy" or is_new or ("optimizer" in name and not keeps_optimizer):
                continue
            try:
                with file.reading(f"{name}.pth"):
                    _load_state(recursive_getattr(model, name), file.state_dict(name), file.is_stock)
            except FileError:
                if not file.is_stock:
                    raise
                self.lost.append(f"the state of `{name}` (it starts afresh)")
        load_variables(model, file, variables)
        if model.use_sde:
            with file.reading("use_sde"):
                model.policy.reset_noise()  # type: ignore[operator]

    def choose_normalizing(self, model: Any) -> None:
        normalize = checked("normalize", self.options.normalize, optional(flag))
        normalization = normalization_of(model)
        normalization.takes_raw = normalize
        state = normalization.observation_state()
        if normalize and state is not None:
            seen, space = state["obs_rms"], model.observation_space
            pairs = [(seen[key], space[key]) for key in seen] if isinstance(seen, dict) else [(seen, space)]
            if any(each.mean.shape != part.shape for each, part in pairs):
                raise ValueError(
                    "`normalize=True` cannot be used: another wrapper reshaped the observations after they were "
                    "normalised. Pass `env=` wrapped in that same order, and take them from `model.get_env()`."
                )
        elif normalize and self.file.is_stock:
            raise ValueError(
                "`normalize=True` needs statistics, and SB3 saves none with a model: pass `env=` with them"
            )


def load_variables(model: BaseAlgorithm, file: ModelFile, names: list[str]) -> None:
    """The tensors that stand outside any network, such as SAC's temperature."""
    for name, value in (file.state_dict(VARIABLES) if names else {}).items():
        if name in names and value is not None:
            with file.reading(f"{VARIABLES}.pth"):  # A compiled optimiser step trusts the size of what it trains.
                own = recursive_getattr(model, name)
                own.data = own.data.copy_(value.data) if own.requires_grad else value.data.to(model.device)


def _check_overrides(model: BaseAlgorithm, file: ModelFile, options: LoadOptions) -> None:
    cls = type(model)
    added = set(dir(cls)) - set(dir(built_in_class(cls)))
    known = {*option_names(cls), *attributes_of(model), *file.entries, *NOT_ARGUMENTS, *added}
    check_names(cls, options.overrides, also=known)
    # As in SB3, `custom_objects` may have entries for other algorithms and versions.
    for name in options.custom_objects.keys() - known - {"lr_schedule", "exploration_schedule"}:
        for meant in difflib.get_close_matches(name, file.entries, n=1, cutoff=0.9):
            raise TypeError(f"{file.name} has no entry `{name}` for `custom_objects`. Did you mean `{meant}`?")


def _check_normalized(file: ModelFile, space: gym.Space | None, env: VecEnv | None, is_drop_in: bool) -> None:
    """For a file of SB3's, which lacks the statistics of its ``VecNormalize``."""
    if (env is None or unwrap_vec_normalize(env) is None) and sb3_files.shows_vec_normalize(file, space):
        text = f"{file.name} was trained under VecNormalize, whose statistics SB3 keeps in another file."
        if env is not None or not is_drop_in:
            raise FileError(f"{text} Pass an `env` that is wrapped with them: `VecNormalize.load(path, env)`.")
        warnings.warn(f"{text} Give `predict` only observations that are normalised with them.", stacklevel=5)


def _keep_log_folder(file: ModelFile, data: State, options: LoadOptions) -> None:
    """A file that is not trusted must not choose where the program writes."""
    saved = data.get("tensorboard_log")
    if not options.allow_pickle:
        data["tensorboard_log"] = None if logger.SummaryWriter is None else log_folder(saved)
    had_one = saved is not None or (file.header or {}).get("had_tensorboard_log")
    if had_one and data.get("tensorboard_log") is None and options.env is not None and logger.SummaryWriter is not None:
        warnings.warn(
            f"The `tensorboard_log` of {file.name} was outside the current folder, and is not kept. "
            "Pass `tensorboard_log=` to go on logging.",
            stacklevel=5,
        )


def _has_own_networks(model: BaseAlgorithm) -> bool:
    """Naming one of torch's or SB3's classes must not free a file from the budget."""
    try:
        (encoder := Encoder(names_classes=True)).encode([model.policy_class, model.policy_kwargs], "policy_kwargs")
    except NotData:
        return True
    return any(map(is_user_class, encoder.named))


def _holds_buffer(file: ModelFile) -> bool:
    return not file.is_stock and "replay_buffer" not in file.pickled_entries and bool(file.entries.get("replay_buffer"))


def _attributes(file: ModelFile, cls: type, given: Keywords, allow_pickle: bool, untrusted: list[str]) -> State:
    pickled = sorted(file.pickled_entries - given.keys())
    if pickled and not allow_pickle:
        raise FileError(
            f"{file.name} needs pickle for {', '.join(f'`{name:.80}`' for name in pickled[:20])}, and unpickling can "
            f"run any code. Pass `allow_pickle=True` if you trust the file, or override: `{pickled[0]:.80}=...`."
        )
    decoder, data = Decoder(file.array, partial(classes.find, may_import=allow_pickle)), {}
    unread = {*_NEVER_DATA, "replay_buffer", *file.pickled_entries, *given, *(() if allow_pickle else untrusted)}
    for name, entry in file.entries.items():
        with file.reading(name):
            if name in pickled:
                data[name] = file.unpickle(name)
            elif name == "policy_kwargs" and name in given.keys() - file.pickled_entries and isinstance(entry, dict):
                data[name] = _overridden_keywords(entry, keywords(given[name]), decoder)
            elif name == "demonstrations" and name not in given:
                data[name] = arrays if isinstance(arrays := decoder.decode(entry), dict) else None  # Never a path.
            elif name not in unread:
                if not _may_set(cls, name):
                    raise ValueError("that is not an attribute that a file may set")
                data[name] = decoder.decode(entry, name)
    with file.reading("data"):
        for name in ("policy_class", "observation_space", "action_space", "n_envs"):
            data[name] = given[name] if name in given else data[name]
    return data


def _overridden_keywords(entry: State, given: Keywords, decoder: Decoder) -> Keywords:
    """The file's ``policy_kwargs``. The program need not have a class that it replaces."""
    stored = dict.fromkeys(entry)
    for key, value in entry.items():
        with suppress(*([classes.MissingClass] if key in given else [])):
            stored |= decoder.decode({key: value}, "policy_kwargs")
    return stored


def _optimizer_class(policy_kwargs: object, default: type = th.optim.Adam) -> type:
    return policy_kwargs.get("optimizer_class", default) if isinstance(policy_kwargs, dict) else default


def _may_set(cls: type, name: str) -> bool:
    """Not a method or a property, nor anything that our class has but a default for a plain value."""
    member, ours = getattr(cls, name, None), getattr(built_in_class(cls), name, None)
    is_code = callable(member) or hasattr(member, "__get__") or name.startswith("__")
    is_users_too = name == "history"  # An attribute of that name takes the place of ours.
    return isinstance(member, View) or is_users_too or (not is_code and isinstance(ours, int | float | None))


def _apply(model: BaseAlgorithm, data: State, given: Keywords) -> dict[str, State]:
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
    set_attributes(model, entries)
    return states


def _attach(trainer: BaseTrainer, env: VecEnv, force_reset: bool) -> None:
    resets = force_reset or env.num_envs != trainer.n_envs
    given = env
    if trainer.normalization.saved is not None:
        env = trainer.normalization.give_to(given, resets)
    if isinstance(trainer, Trainer) and trainer.is_space_inferred is not None:
        env = offline.fit_to_env(trainer, env)
    check_for_correct_spaces(env, trainer.observation_space, trainer.action_space)
    trainer.env = env
    trainer.n_envs = env.num_envs
    trainer.normalization.follow(env, given)
    if resets:
        trainer.observations = None
    elif trainer.observations is not None and isinstance(env, VecTransposeImage) and not env.skip:
        # A file keeps no memory layout, and convolutions round differently in each.
        trainer.observations = map_observations(_as_transposed, trainer.observations, env.observation_space)


def _as_transposed(array: np.ndarray, space: gym.Space) -> np.ndarray:
    """With the collector's copy, which gives a single channel another stride."""
    return np.array(array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)) if is_image_space(space) else array


def _load_state(holder: th.nn.Module | th.optim.Optimizer, state: State, quietly: bool) -> None:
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
