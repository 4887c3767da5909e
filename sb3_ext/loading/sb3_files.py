"""Reading the attributes of a model saved by SB3 or sb3-contrib, from 1.0 and its previews on, without running code.

SB3 pickles every attribute that JSON cannot hold. ``Importer.recover`` tries several ways to get such a value without
running its pickle: ``saving.unpickling`` reads it as data, and ``sb3_text`` reads the text that SB3 writes beside it.
``sb3_settings`` then converts the settings to this package's form.

An attribute that cannot be recovered is an error if it may decide the model's actions. If it matters only to further
training, the default is used and the user is warned.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.loading import sb3_settings, sb3_text
from sb3_ext.loading.sb3_settings import Weights
from sb3_ext.loading.sb3_text import Entry, Unreadable, type_name
from sb3_ext.saving import classes
from sb3_ext.saving.allow_lists import BASES
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder, Encoder
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils import sb3_internals
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import State

__all__ = ["Entry", "Importer", "shows_vec_normalize", "type_name"]

_SPACES = ("observation_space", "action_space")
# Counters that a blank model does not have among its attributes yet.
_COUNTERS = ("n_envs", "_n_calls", "exploration_rate")
# Entries of old versions that are not attributes of the user's, and have no use here.
_OBSOLETE = {"actor", "_last_dones"}
# Where the run stood. A new run does not need these, so losing them gets no warning.
_TRANSIENT = ("_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer", "ep_success_buffer")
# `sb3_settings` estimates these if they are lost, and says so itself.
_ESTIMATED = ("learning_rate", "train_freq")
# The `policy_kwargs` that a model can act without: they are for training only, or follow from the weights.
_DISPENSABLE_POLICY_KWARGS = ("optimizer_class", "optimizer_kwargs", "net_arch", "device")


class Importer:
    """Works out a model's attributes from a file of SB3's.

    :param model: A blank model of the class to build, for its defaults.
    :param env: The caller's environment, whose spaces take the place of the pickled ones.
    :param given: The values that the caller passed in place of the file's.
    :param allow_pickle: Whether a pickle that cannot be read as data may be run.
    :param lost: Gets a description of each attribute that could not be recovered, and that only training needs.
    """

    def __init__(
        self,
        file: ModelFile,
        model: BaseAlgorithm,
        env: VecEnv | None,
        given: Keywords,
        allow_pickle: bool,
        lost: list[str],
    ):
        self.file = file
        self.model = model
        self.env = env
        self.given = given
        self.allow_pickle = allow_pickle
        self.lost = lost

    def attributes(self, weights: Weights, never_saved: list[str]) -> State:
        """Return the attributes to assign, by name. Old names in the policy's ``weights`` are updated in place.

        :param never_saved: The attributes that the model rebuilds itself, and that are not read even if present.
        """
        entries = self.file.entries
        users_attributes = {name for name in entries if not hasattr(self.model, name)} - _OBSOLETE  # Kept, as in SB3.
        wanted = {*vars(self.model), *_COUNTERS, *_SPACES, *users_attributes}
        wanted -= set(never_saved)
        wanted -= self.given.keys() - {"policy_kwargs"}  # The caller's `policy_kwargs` are merged into the file's.

        attributes: State = {}
        for name in entries:
            if name in wanted:
                with self.file.reading(name):
                    attributes.update(self.recover(name))

        with self.file.reading("data"):
            for name in _SPACES:
                if name in self.given:
                    self.given[name] = sb3_text.matching_space(entries[name], self.given[name], name, self.file.name)
            sb3_settings.convert(attributes, weights, self.file, self.model, self.given, self.lost)
        return attributes

    def recover(self, name: str) -> State:
        """Return ``{name: value}`` for an entry, or ``{}`` if it is lost and the model can act without it."""
        entry = self.file.entries[name]
        if name not in self.file.pickled_entries:
            return {name: Decoder(self.file.array).decode(entry)}

        # 1. The environment's space, if it agrees with the file's.
        if name in _SPACES and self.env is not None:
            return {name: sb3_text.matching_space(entry, getattr(self.env, name), name, self.file.name)}

        # 2. The text, for the entries where SB3's classes have to be replaced by this package's.
        with suppress(Unreadable):
            if name == "policy_class":
                return {name: self._read_policy_class(entry)}
            if name == "policy_kwargs":
                return {name: self._read_policy_kwargs(entry)}
            if name in ("learning_rate", "clip_range", "clip_range_vf"):
                return {name: sb3_text.read_schedule(entry)}

        # 3. The pickle, read as data.
        with suppress(Exception):
            return {name: _checked_copy(self.file.unpickle_data(name), name)}

        # 4. The pickle, run. That can still fail, for example if the old `gym` is not installed.
        if self.allow_pickle:
            with suppress(Exception):
                value = self.file.unpickle(name)
                return {name: sb3_internals.convert_space(value) if name in _SPACES else value}

        # 5. Whatever the text gives.
        return self._recover_from_text(name, entry)

    def _recover_from_text(self, name: str, entry: Entry) -> State:
        """Do ``recover``'s job for an entry whose pickle could not be used."""
        if name in _SPACES:
            with suppress(Unreadable):
                return {name: sb3_text.read_space(entry, name)}
            raise FileError(f"{self.file.name} does not show all of its `{name}` as data. Pass `env=` to supply it.")
        if name.endswith("_class") and name in BASES:  # The program may define a class of the same name.
            with suppress(ValueError):
                return {name: classes.find(sb3_text.name_of_pickled_class(entry), BASES[name])}
        if name == "policy_class":
            raise self._needs_pickle_error("a custom policy class", name)
        if name == "policy_kwargs":
            return {name: self._read_policy_kwargs(entry, is_last_resort=True)}
        if name == "action_noise":
            with suppress(Unreadable):
                return {name: sb3_text.read_action_noise(entry, self.lost)}

        if name not in (*_TRANSIENT, *_ESTIMATED):
            self.lost.append(f"`{name:.80}` (the default is used)")
        return {}

    def _read_policy_class(self, entry: Entry) -> type:
        """Return the built-in policy class that corresponds to SB3's, whose name shows in that of its constructor."""
        if not sb3_settings.has_sb3_policy(self.file):
            raise Unreadable
        constructor = str(entry.get("__init__"))
        if "MultiInput" in constructor:
            return self.model.policy_aliases["MultiInputPolicy"]
        if "Cnn" in constructor:
            return self.model.policy_aliases["CnnPolicy"]
        return self.model.policy_aliases["MlpPolicy"]

    def _read_policy_kwargs(self, entry: Entry, is_last_resort: bool = False) -> Keywords:
        """Read the ``policy_kwargs`` that the caller does not replace from the entry's text.

        :param is_last_resort: In place of raising ``Unreadable`` for a value, drop it if the model can act without
            it, and raise a ``FileError`` if not.
        """
        replaced = self.given.get("policy_kwargs") or ()
        policy_kwargs = {}
        for name, value in entry.items():
            if name.startswith(":") or name in replaced:
                continue
            if not isinstance(value, str):
                policy_kwargs[name] = value
                continue
            try:
                policy_kwargs[name] = sb3_text.read_class_or_integer(value, BASES.get(name, BASES["policy_kwargs"]))
            except Unreadable:
                if not is_last_resort:
                    raise
                if name not in _DISPENSABLE_POLICY_KWARGS:
                    what = f"`{name:.80}={value:.200}` in `policy_kwargs`"
                    raise self._needs_pickle_error(what, "policy_kwargs") from None
                if name == "optimizer_class":
                    self.lost.append(f"the optimiser {value:.200} (the default is used)")

        if "optimizer_class" in entry and "optimizer_class" not in {*policy_kwargs, *replaced}:
            policy_kwargs.pop("optimizer_kwargs", None)  # They were for the optimiser that is lost.
        return policy_kwargs

    def _needs_pickle_error(self, what: str, name: str) -> FileError:
        return FileError(
            f"{self.file.name} has {what}, which cannot be read without pickle and may decide its actions. "
            f"Import or define its class first, override it with `{name}=...`, "
            "or pass `allow_pickle=True` if you trust the file."
        )


def _checked_copy(value: object, name: str) -> object:
    """Encode and decode an unpickled value, so that it passes the codec's checks on classes and sizes."""
    encoder = Encoder(names_classes=True)
    encoded = encoder.encode(value, name)
    decoder = Decoder(lambda member: encoder.arrays[member].copy(), classes.find)
    return decoder.decode(encoded, name)


def shows_vec_normalize(file: ModelFile, space: Any) -> bool:
    """Whether a file of SB3's shows that its model was trained under ``VecNormalize``.

    SB3 does not record that. The only sign is in the last observation, which it saves both raw and as the policy saw
    it. So a False is not certain.

    :param space: The model's observation space.
    """
    if file.algorithm in sb3_settings.ON_POLICY:
        return file.entries.get("_last_original_obs") is not None

    # An off-policy model has that entry either way: without VecNormalize, it holds the observation before the last.
    # So look for an observation that is outside the space, or of another dtype, while the raw one is not.
    try:
        seen = file.unpickle_data("_last_obs")
        raw = file.unpickle_data("_last_original_obs")
        parts = [(space, seen, raw)]
        if isinstance(seen, dict):
            parts = [(space[key], seen[key], raw[key]) for key in seen]
        return any(
            isinstance(box, spaces.Box) and _contains(box, raw_part) and not _contains(box, seen_part)
            for box, seen_part, raw_part in parts
        )
    except (FileError, LookupError, AttributeError, TypeError, ValueError):
        return False


def _contains(box: spaces.Box, batch: np.ndarray) -> bool:
    """Whether a batch of observations has the Box's dtype and lies within its bounds."""
    return batch.dtype == box.dtype and bool(((box.low <= batch) & (batch <= box.high)).all())
