"""Models saved by SB3 or sb3-contrib, from 1.0 and its previews on, read without running their code.

A pickled entry is read as data where it can be. Next to each, SB3 also writes the object's attributes as JSON or as
text. Where a pickle is too old or holds code, that and the weights are mostly enough.
"""

import base64
import pickletools
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.replay.any_buffer import PLAIN_BUFFERS
from sb3_ext.saving import classes
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import BASES, Decoder, Encoder, known_classes
from sb3_ext.saving.model_files import PICKLED, ModelFile
from sb3_ext.schedules import Schedule, linear
from sb3_ext.utils import sb3_internals

# What SB3 writes for an object: its pickle, its type, and each of its attributes as JSON or as text.
Entry: TypeAlias = dict[str, Any]
Weights: TypeAlias = dict[str, th.Tensor]

_POLICY_MODULES = {
    "DQN": "stable_baselines3.dqn.policies",
    "QRDQN": "sb3_contrib.qrdqn.policies",
    "DDPG": "stable_baselines3.td3.policies",
    "TD3": "stable_baselines3.td3.policies",
    "SAC": "stable_baselines3.sac.policies",
    "TQC": "sb3_contrib.tqc.policies",
    "A2C": "stable_baselines3.common.policies",
}
_WITH_CRITICS = ("DDPG", "TD3", "SAC", "TQC")
# A decaying schedule ends near 0, or below it.
_SMALLEST_USEFUL_RATE = 1e-6
_SPACES = ("observation_space", "action_space")
_COUNTERS = ("n_envs", "_n_calls", "exploration_rate")
# Where the run stood, which a new run does not need.
_TRANSIENT = ("_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer", "ep_success_buffer")


class Unreadable(Exception):
    """An entry whose readable part does not say enough."""


def _numbers(text: object) -> np.ndarray:
    """An array from how NumPy prints it."""
    try:
        return np.array(re.sub(r"[\[\],]", " ", str(text)).split(), dtype=float)
    except ValueError:  # Long arrays are printed with "...".
        raise Unreadable from None


def _readable(entry: Entry) -> Entry:
    return {name: value for name, value in entry.items() if not name.startswith(":")}


def type_name(entry: Entry) -> str:
    return str(entry.get(":type:")).rstrip("'>").rpartition(".")[2]


def _from_text(text: str, base: type) -> int | type:
    """A class, or a NumPy integer, from how SB3 prints what JSON cannot hold."""
    if text.isdecimal():
        return int(text)
    for cls in known_classes().values():
        if text == str(cls):
            return cls
    if match := re.fullmatch(r"<class '(.*)'>", text):
        with suppress(classes.MissingClass):
            return classes.find(match[1], base)
    raise Unreadable


def _copied(value: object, name: str) -> object:
    """An unpickled value that has passed the checks of our own files, on its classes and its sizes."""
    encoded = (encoder := Encoder(names_classes=True)).encode(value, name)
    return Decoder(lambda member: encoder.arrays[member].copy(), classes.find).decode(encoded, name)


def _bound(text: str, shape: tuple[int, ...], must_be_whole: bool) -> float | np.ndarray:
    """NumPy prints only the corners of a long array. Those of an observation's bounds, such as an image's, will do."""
    numbers = _numbers(text if must_be_whole else text.replace("...", " "))
    if len(set(numbers)) > 1 and "..." in text:
        raise Unreadable
    return numbers[0].item() if "..." in text else numbers.reshape(shape)


def _space(entry: Entry, name: str) -> spaces.Space:
    kind, shape = type_name(entry), tuple(entry.get("_shape", entry.get("shape")) or ())
    parts: dict[str, object]
    if kind == "Box":
        dtype, parts = np.dtype(str(entry["dtype"])), {"shape": shape}
        for key in ("low", "high"):
            bound = _bound(entry[key], shape, must_be_whole=name == "action_space")
            parts[key] = np.array(bound, dtype) if np.ndim(bound) else dtype.type(bound)
        parts["dtype"] = dtype
    elif kind == "Discrete":
        parts = {"n": int(entry["n"]), "start": int(entry.get("start", 0))}
    elif kind == "MultiDiscrete":
        parts = {key: _numbers(entry[key]).astype(int).reshape(shape) for key in entry.keys() & {"nvec", "start"}}
    elif kind == "MultiBinary":
        parts = {"n": shape[0] if len(shape) == 1 else shape}
    else:
        raise Unreadable
    return Decoder(lambda _: np.empty(0)).space(getattr(spaces, kind), parts)


def shows_vec_normalize(file: ModelFile, space: Any) -> bool:
    """Whether the policy's last observation was not what the environment gave. SB3 keeps no other trace of it."""
    if file.algorithm == "A2C":
        return file.entries.get("_last_original_obs") is not None
    # The off-policy classes fill that entry either way: without VecNormalize, with the observation before.
    try:
        seen, raw = (file.unpickle_data(name) for name in ("_last_obs", "_last_original_obs"))
        each = [(space[key], seen[key], raw[key]) for key in seen] if isinstance(seen, dict) else [(space, seen, raw)]
        return any(_fits(box, raw) and not _fits(box, seen) for box, seen, raw in each if isinstance(box, spaces.Box))
    except (FileError, LookupError, AttributeError, TypeError, ValueError):
        return False


def _fits(box: spaces.Box, batch: np.ndarray) -> bool:
    return batch.dtype == box.dtype and bool(((box.low <= batch) & (batch <= box.high)).all())


def _widths(weights: Weights, prefix: str) -> list[int]:
    return [len(w) for name, w in weights.items() if re.fullmatch(rf"{prefix}\.\d+\.weight", name) and w.ndim == 2]


class Importer:
    """Works out a model's attributes. What is lost, and only matters to further training, goes in ``lost``.

    :param model: One that is not set up, for its defaults.
    """

    def __init__(
        self,
        file: ModelFile,
        model: BaseAlgorithm,
        env: VecEnv | None,
        given: dict[str, Any],
        allow_pickle: bool,
        lost: list[str],
    ):
        self.file, self.model, self.env, self.given = file, model, env, given
        self.allow_pickle, self.lost = allow_pickle, lost
        self.entries = file.entries

    def attributes(self, weights: Weights, never_saved: list[str]) -> dict[str, Any]:
        """Also brings the names in ``weights`` up to date."""
        model, data = self.model, {}
        wanted = {*vars(model), *_COUNTERS, *_SPACES}
        # A user's own attributes come along, as in SB3.
        wanted |= {name for name in self.entries if not hasattr(model, name)} - {"actor", "_last_dones"}
        # An override of `policy_kwargs` is merged into the file's.
        wanted -= {*never_saved, *(self.given.keys() - {"policy_kwargs"})}
        for name in (name for name in self.entries if name in wanted):
            with self.file.reading(name):
                data.update(self.recover(name))
        with self.file.reading("data"):
            for name in _SPACES:
                if name in self.given:
                    self.given[name] = self._check_space(self.entries[name], self.given[name], name)
            self._adapt(data, weights)
        return data

    def recover(self, name: str) -> dict[str, object]:
        entry = self.entries[name]
        if name not in self.file.pickled_entries:
            return {name: Decoder(self.file.array).decode(entry)}
        readers: dict[str, Callable[[Entry], object]] = {
            "policy_class": self._policy_class,
            "policy_kwargs": self._policy_kwargs,
            "learning_rate": self._schedule,
        }
        if name in _SPACES and self.env is not None:
            return {name: self._check_space(entry, getattr(self.env, name), name)}
        if name in readers:
            with suppress(Unreadable):
                return {name: readers[name](entry)}
        with suppress(Exception):
            return {name: _copied(self.file.unpickle_data(name), name)}
        if self.allow_pickle:
            with suppress(Exception):  # Such as a missing `gym`. The readable part may still do.
                value = self.file.unpickle(name)
                return {name: sb3_internals.convert_space(value) if name in _SPACES else value}
        return self._make_do(name, entry)

    def _make_do(self, name: str, entry: Entry) -> dict[str, object]:
        if name in _SPACES:
            with suppress(Unreadable):
                return {name: _space(entry, name)}
            raise FileError(f"{self.file.name} does not show all of its `{name}` as data. Pass `env=` to supply it.")
        if name.endswith("_class") and name in BASES:
            with suppress(ValueError):
                return {name: classes.find(self._name_of_copied_class(entry), BASES[name])}
        if name == "policy_kwargs":
            return {name: self._policy_kwargs(entry, last_resort=True)}
        if name == "policy_class":
            raise self._refusal("a custom policy class", name)
        if name == "action_noise":
            with suppress(Unreadable):
                return {name: self._action_noise(entry)}
        if name not in (*_TRANSIENT, "learning_rate", "train_freq"):
            self.lost.append(f"`{name:.80}` (the default is used)")
        return {}

    def _name_of_copied_class(self, entry: Entry) -> str:
        """A script's class is pickled whole. Its name follows those of cloudpickle's helper and of its metaclass."""
        instructions = islice(pickletools.genops(base64.b64decode(entry[PICKLED])), 40)
        _, _, _, _, name, *_ = (text for opcode, text, _ in instructions if "UNICODE" in opcode.name)
        return f"{entry.get('__module__')}.{name}"

    def _refusal(self, what: str, name: str) -> FileError:
        return FileError(
            f"{self.file.name} has {what}, which cannot be read without pickle and may decide its actions. "
            f"Import or define its class first, override it with `{name}=...`, "
            "or pass `allow_pickle=True` if you trust the file."
        )

    def _policy_class(self, entry: Entry) -> type:
        if entry.get("__module__") != _POLICY_MODULES[self.file.algorithm]:
            raise Unreadable
        constructor = str(entry.get("__init__"))
        alias = (
            "MultiInputPolicy" if "MultiInput" in constructor else "CnnPolicy" if "Cnn" in constructor else "MlpPolicy"
        )
        return self.model.policy_aliases[alias]

    def _policy_kwargs(self, entry: Entry, last_resort: bool = False) -> dict[str, object]:
        keywords = {}
        for name, value in _readable(entry).items():
            if name in (self.given.get("policy_kwargs") or ()):
                continue
            try:
                keywords[name] = (
                    _from_text(value, BASES.get(name, BASES["policy_kwargs"])) if isinstance(value, str) else value
                )
            except Unreadable:
                if not last_resort:
                    raise
                if name not in ("optimizer_class", "optimizer_kwargs", "net_arch", "device"):
                    raise self._refusal(f"`{name:.80}={value:.200}` in `policy_kwargs`", "policy_kwargs") from None
                if name == "optimizer_class":
                    self.lost.append(f"the optimiser {value:.200} (the default is used)")
        if "optimizer_class" in entry.keys() - keywords.keys() - set(self.given.get("policy_kwargs") or ()):
            keywords.pop("optimizer_kwargs", None)
        return keywords

    def _schedule(self, entry: Entry) -> Schedule:
        kind = type_name(entry)
        if kind == "FloatSchedule" and (
            match := re.fullmatch(r"ConstantSchedule\(val=(.*)\)", entry["value_schedule"])
        ):
            return float(match[1])
        if kind == "ConstantSchedule":
            return float(entry["val"])
        if kind == "LinearSchedule":
            return linear(float(entry["start"]), float(entry["end"]), float(entry["end_fraction"]))
        if kind == "SimpleLinearSchedule":
            return linear(float(entry["initial_value"]))
        raise Unreadable

    def _action_noise(self, entry: Entry) -> ActionNoise:
        printed = r"(Normal|OrnsteinUhlenbeck)ActionNoise\(mu=(.*), sigma=(.*)\)"
        if match := re.fullmatch(printed, str(entry.get("_base_noise")), re.DOTALL):  # For several environments.
            if match[1] != "Normal":
                self.lost.append("`theta` and `dt` of `action_noise` (the defaults are used)")
            kind = NormalActionNoise if match[1] == "Normal" else OrnsteinUhlenbeckActionNoise
            return kind(_numbers(match[2]), _numbers(match[3]))
        if type_name(entry) == "NormalActionNoise":
            return NormalActionNoise(_numbers(entry["_mu"]), _numbers(entry["_sigma"]))
        if type_name(entry) == "OrnsteinUhlenbeckActionNoise":
            mean, sigma = _numbers(entry["_mu"]), _numbers(entry["_sigma"])
            return OrnsteinUhlenbeckActionNoise(mean, sigma, float(entry["_theta"]), float(entry["_dt"]))
        raise Unreadable

    def _check_space(self, entry: Entry, space: spaces.Space, name: str) -> spaces.Space:
        """The environment's space, if it agrees with what the file shows of its own."""
        saved: dict[str, object] = {"shape": entry.get("_shape", entry.get("shape"))}
        found: dict[str, object] = {"shape": None if space.shape is None else list(space.shape)}
        if type_name(entry) in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict"):
            saved["is"], found["is"] = True, isinstance(space, getattr(spaces, type_name(entry)))
        if isinstance(space, spaces.Discrete) and "n" in entry:
            saved["n"], found["n"] = int(entry["n"]), int(space.n)
        if isinstance(space, spaces.Box) and len(space.shape) == 3:  # Only uint8 images are divided by 255.
            saved["uint8"], found["uint8"] = entry.get("dtype") == "uint8", space.dtype == np.uint8
        if isinstance(space, spaces.Dict):
            keys = re.findall(r"'([^']*)'[:,] \w+\(", str(entry.get("spaces")))
            saved["keys"], found["keys"] = sorted(keys), sorted(space.spaces)
            if saved == found:  # The features are joined in the file's order of keys.
                space = spaces.Dict([(key, space[key]) for key in keys])
        agrees = saved == found
        if agrees and name == "action_space" and isinstance(space, spaces.Box):  # Actions are scaled to the bounds.
            for bound in ("low", "high"):
                if "..." not in str(entry[bound]):
                    agrees &= np.allclose(_numbers(entry[bound]), getattr(space, bound).ravel(), rtol=1e-5, atol=1e-7)
        if not agrees:
            readable = {
                key: entry[key] for key in ("n", "_shape", "shape", "dtype", "low", "high", "spaces") if key in entry
            }
            raise FileError(
                f"{self.file.name} has another `{name}`, {type_name(entry)} {readable!s:.400}, than {space}"
            )
        return space

    def _adapt(self, data: dict[str, Any], weights: Weights) -> None:
        """Bring what older versions wrote, and what SB3 does otherwise, to how this package holds it."""
        self._adapt_policy(data.setdefault("policy_kwargs", {}), weights)
        if "learning_rate" not in self.given and not data.get("learning_rate"):
            data["learning_rate"] = self._last_learning_rate()
            self.lost.append(f"`learning_rate` ({data['learning_rate']} is used)")
        if self.file.algorithm == "A2C":
            return
        self._adapt_rollout_length(data)
        if "train_freq" not in data.keys() | self.given.keys():
            data["train_freq"] = self._estimated_train_freq()
            self.lost.append(f"`train_freq` ({data['train_freq']} is used, which gives its ratio of updates to steps)")
        # SB3 ignores its own `n_steps` unless it also went to the buffer.
        data["n_steps"] = (self.entries.get("replay_buffer_kwargs") or {}).get("n_steps", 1)
        buffer_kwargs = data.get("replay_buffer_kwargs", {})
        if data.get("replay_buffer_class") in (None, *PLAIN_BUFFERS) and "replay_buffer_class" not in self.given:
            data["replay_buffer_class"] = None
            kept = {"handle_timeout_termination"}
        else:
            kept = buffer_kwargs.keys() - {"online_sampling", "max_episode_length"}  # HER's, until SB3 1.8.
        data["replay_buffer_kwargs"] = {name: value for name, value in buffer_kwargs.items() if name in kept}

    def _adapt_rollout_length(self, data: dict[str, Any]) -> None:
        """Until SB3 0.11, a rollout had a length in steps and another in episodes, and the unused one was -1."""
        n_episodes = data.pop("n_episodes_rollout", -1)
        if "train_freq" in self.given or n_episodes <= 0:
            return
        if data.get("train_freq", -1) <= 0:
            data["train_freq"] = (n_episodes, "episode")
        else:
            self.lost.append(f"`n_episodes_rollout` (rollouts have the {data['train_freq']} steps of `train_freq`)")

    def _adapt_policy(self, keywords: dict[str, object], weights: Weights) -> None:
        for obsolete in ("device", "sde_net_arch"):
            keywords.pop(obsolete, None)
        # The default widths have changed between versions, and the weights have not.
        algorithm = self.file.algorithm
        if algorithm == "A2C":
            widths: list[int] | dict[str, list[int]] = {
                key: _widths(weights, f"mlp_extractor.{net}_net") for key, net in (("pi", "policy"), ("vf", "value"))
            }
            for name in [name for name in weights if name.startswith("features_extractor.")]:
                for alias in ("pi_", "vf_"):  # Added in SB3 1.7.
                    weights.setdefault(alias + name, weights[name])
        elif algorithm in _WITH_CRITICS:
            keywords["n_critics"] = len({name.split(".")[1] for name in weights if name.startswith("critic.qf")})
            actor = _widths(weights, "actor.latent_pi") or _widths(weights, "actor.mu")[:-1]
            widths = {"pi": actor, "qf": _widths(weights, "critic.qf0")[:-1]}
        else:
            widths = _widths(weights, "(q_net.q_net|quantile_net.quantile_net)")[:-1]
        if isinstance(widths, dict) and len({tuple(sizes) for sizes in widths.values()}) == 1:
            widths = widths["pi"]
        if self.entries["policy_class"].get("__module__") == _POLICY_MODULES[algorithm]:
            keywords["net_arch"] = widths

    def _last_learning_rate(self) -> Schedule:
        name = "actor.optimizer" if self.file.algorithm in _WITH_CRITICS else "policy.optimizer"
        try:
            last = float(self.file.state_dict(name)["param_groups"][0]["lr"])
        except FileError:
            last = 0.0
        return last if last >= _SMALLEST_USEFUL_RATE else self.model.learning_rate

    def _estimated_train_freq(self) -> object:
        entries = self.entries
        if entries["gradient_steps"] <= 0:
            return 1
        rounds = entries.get("_n_updates", 0) / entries["gradient_steps"]
        steps = (entries["num_timesteps"] - entries["learning_starts"]) / entries["n_envs"]
        return max(round(steps / rounds), 1) if rounds else vars(self.model)["train_freq"]
