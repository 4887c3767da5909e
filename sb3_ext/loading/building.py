"""The one path from an open model file to a working model.

As in SB3, the constructor never sees the file's values. A blank model is made, the saved attributes are assigned to
it, and only then does ``_setup_model`` build the networks, into which the saved weights are copied.

Throughout, ``given`` holds the values that the caller passed in place of the file's, by attribute name.
"""

import difflib
import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.loading import attributes, environment, network_limit, weights
from sb3_ext.loading.options import LoadOptions
from sb3_ext.registry import built_in_class, check_names, option_names, registered_class, setting_names
from sb3_ext.saving import buffer_files
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.settings import is_unchanged
from sb3_ext.training.views import attributes_of
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.global_generators import globals_kept
from sb3_ext.utils.type_aliases import State

# SB3's scripts pass these in `custom_objects`. Here they are rebuilt from the settings, so no file has them.
_REBUILT_SCHEDULES = {"lr_schedule", "exploration_schedule"}
# How alike two names must be (difflib's ratio) for one to count as a misspelling of the other. It is high, because
# `custom_objects` may rightly hold the similar names of other algorithms.
_MISSPELLING_SIMILARITY = 0.9


def build_model(cls: Any, file: ModelFile, options: LoadOptions) -> Any:
    """Build a model of the algorithm class ``cls`` from a file of this package's or of SB3's.

    Call it directly from a public ``load``: the warnings count stack frames to point at the user's line.
    """
    _check_saved_by(cls, file)
    if not isinstance(options.custom_objects, dict):
        raise ValueError("`custom_objects` must be a dict or None")
    lost: list[str] = []  # What a file of SB3's does not give without pickle, and only further training needs.

    with globals_kept():  # Setting up a model seeds the global generators.
        # 1. Make a blank model.
        env = None if options.env is None else cls._wrap_env(options.env)
        model = cls(policy="MlpPolicy", env=None, device=_choose_device(file, options), _init_setup_model=False)
        given = _given_values(model, file, options)
        _check_given_names(model, file, options)

        # 2. Assign the saved attributes, and then the caller's.
        policy_weights = file.state_dict("policy")
        saved = attributes.read(model, file, options, env, given, policy_weights, lost)
        saved_optimizer = weights.optimizer_class(saved.get("policy_kwargs"))
        with file.reading("data"):
            part_states = attributes.assign(model, saved, given)
            model._trainer.set_state(part_states)  # Setting up checks the settings against the run's state.

        # 3. Attach the environment, and build the networks.
        environment.attach(model, file, options, env)
        with network_limit.building_within_limit(model, file):
            model._setup_model()

        # 4. Put back the state of the run.
        _restore_run(model, file, part_states, given)
        _restore_included_buffer(model, file, given, options.allow_pickle)
        weights.restore(model, file, policy_weights, saved_optimizer, given, lost)
        _warn_of_lost(file, lost, options.allow_pickle)

        # 5. Give each changed setting the effect that assigning it has.
        for name in _changed_settings(model, file, given):
            model._apply_override(name)

    model._reject_unused_arguments(options.overrides)
    environment.apply_normalize_option(model, file, options.normalize)
    return model


def _check_saved_by(cls: type, file: ModelFile) -> None:
    """Raise unless the file was saved by the algorithm that ``cls`` is or extends."""
    algorithm = registered_class(cls).__name__
    # In SB3, DDPG is TD3 with other defaults, so its TD3 opens DDPG's files.
    is_sb3_ddpg_as_td3 = file.is_from_sb3 and file.algorithm == "DDPG" and algorithm == "TD3"
    if file.algorithm != algorithm and not is_sb3_ddpg_as_td3:
        raise FileError(
            f"{file.name} was saved by {file.algorithm}, not by {cls.__name__}. "
            "Load it with that class, or with `sb3_ext.load`, which finds the class."
        )


def _choose_device(file: ModelFile, options: LoadOptions) -> th.device | str:
    """Return the caller's device. Without one, a model that the method ``auto`` put on the CPU goes back there."""
    if options.device == "auto" and file.entries.get(attributes.AUTO_CHOSE_CPU) is True:
        return "cpu"
    return options.device


def _given_values(model: Any, file: ModelFile, options: LoadOptions) -> Keywords:
    """Merge ``custom_objects``, the overrides, and the settings that an override changes along with its own."""
    given = {name: value for name, value in options.custom_objects.items() if name in file.entries}
    given.update(options.overrides)
    for name, value in options.overrides.items():
        given = model._settings_displaced_by(name, value) | given
    return given


def _check_given_names(model: BaseAlgorithm, file: ModelFile, options: LoadOptions) -> None:
    """Raise a ``TypeError`` for an unknown override, or for a misspelt name in ``custom_objects``."""
    cls = type(model)
    added_by_subclass = set(dir(cls)) - set(dir(built_in_class(cls)))
    known = {*option_names(cls), *attributes_of(model), *file.entries, *attributes.NOT_ARGUMENTS, *added_by_subclass}
    check_names(cls, options.overrides, also=known)

    # As in SB3, `custom_objects` may have entries for other algorithms and versions, which are ignored.
    for name in options.custom_objects.keys() - known - _REBUILT_SCHEDULES:
        similar = difflib.get_close_matches(name, file.entries, n=1, cutoff=_MISSPELLING_SIMILARITY)
        if similar:
            raise TypeError(f"{file.name} has no entry `{name}` for `custom_objects`. Did you mean `{similar[0]}`?")


def _restore_run(model: Any, file: ModelFile, part_states: dict[str, State], given: Keywords) -> None:
    """Give the trainer's parts their saved state, and choose the seed for further training."""
    trainer = model._trainer
    if _replaces_explorer_state(given):
        part_states.get("behaviour", {}).pop("explorer_class", None)

    with file.reading("data"):
        trainer.set_state(part_states)  # Again, because setting up seeded the generators and made the explorer.
        seed = model.seed
        if seed is not None and model.num_timesteps and "seed" not in given:
            # With its first seed, a resumed run would meet the same episodes and noise again after each load.
            entropy = [seed, trainer.num_timesteps, trainer.n_episodes, trainer.n_updates]
            seed = int(np.random.default_rng(entropy).integers(2**31))
            BaseAlgorithm.set_random_seed(model, seed)
        trainer.generators.seed_next_run(seed, uses_cuda=model.device.type == "cuda")


def _replaces_explorer_state(given: Keywords) -> bool:
    """Whether the caller passed an explorer with a state of its own. A class has none, so the saved one applies."""
    return "explorer" in given and not isinstance(given["explorer"], type)


def _restore_included_buffer(model: Any, file: ModelFile, given: Keywords, allow_pickle: bool) -> None:
    """Load the replay buffer of a model that was saved with ``include=["replay_buffer"]``.

    A pickled buffer is not handled here: it was assigned with the other attributes.
    """
    entry = file.entries.get("replay_buffer")
    if not entry or file.is_from_sb3 or "replay_buffer" in file.pickled_entries or "replay_buffer" in given:
        return
    trainer = model._trainer
    empty = trainer.empty_buffer()
    trainer.buffer = buffer_files.from_data(entry, file, empty, allow_pickle)
    for name in vars(empty).keys() & {"device", "env"}:  # These belong to this process, so no file has them.
        vars(trainer.buffer)[name] = vars(empty)[name]


def _warn_of_lost(file: ModelFile, lost: list[str], allow_pickle: bool) -> None:
    if not lost:
        return
    advice = "" if allow_pickle else " If you trust the file, `allow_pickle=True` may recover more."
    warnings.warn(
        f"Could not recover from {file.name}: {'; '.join(lost)}. None of this changes its actions.{advice}",
        stacklevel=4,
    )


def _changed_settings(model: BaseAlgorithm, file: ModelFile, given: Keywords) -> list[str]:
    """List the settings to which the caller gave other values than the file has."""
    names = [name for name in setting_names(type(model)) if name in given]
    if not _replaces_explorer_state(given):
        names = [name for name in names if name != "explorer"]
    return [name for name in names if not is_unchanged(getattr(model, name), file.entries.get(name))]
