"""What a model knows of the wrappers that normalise its observations, and how it tells raw ones from theirs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize

from sb3_ext._spaces import Observations, State
from sb3_ext.saving import gym_statistics, normalization

_WITH_LATEST = (VecNormalize, gym_statistics.VecNormalizeObservation)
# The last two may have a wrapper in another process.
_GYMNASIUMS = (*gym_statistics.CLASSES[gym_statistics.OBSERVATIONS], SubprocVecEnv, AsyncVectorEnv)
_RARE = 4.0  # Few normalised values are larger.
_RAW_DEVIATIONS = 6.0  # Few raw ones are further from their mean.
_CALLS_TO_TRUST, _TELLING_ROWS = 20, 3
_ROUNDS_PER_NOTE = 256


class WrapperStatistics:
    """Keeps a copy of the statistics of Gymnasium's wrappers, since their processes may be gone when it is needed."""

    def __init__(self) -> None:
        self._noted: State | None = None
        self._live: gym_statistics.Statistics | None = None  # During a run.
        self._of_workers: dict[int, State] = {}

    def __getstate__(self) -> State:
        return {**vars(WrapperStatistics()), "_noted": self.state()}

    def state(self) -> State | None:
        if self._live:
            with suppress(EOFError, OSError):  # Ctrl-C ends their processes. The last note then stands.
                self._noted = self._live.read()
        return self._noted

    def attach(self, env: VecEnv | None) -> None:
        statistics = gym_statistics.Statistics(env)
        self._noted, self._live = statistics.read(), None if self._live is None else statistics

    @contextmanager
    def running(self, env: VecEnv | None) -> Iterator[None]:
        self._live, self._of_workers = gym_statistics.Statistics(env), {}
        try:
            yield
        finally:
            self.state()
            self._live = None

    def refresh(self, iteration: int) -> None:
        """Read them now and then during a run."""
        if iteration % _ROUNDS_PER_NOTE == 0 or iteration.bit_count() == 1:
            self.state()

    def pool(self, worker: int, state: State | None) -> None:
        """Where workers play, the model's own wrappers see nothing. They take the workers' statistics, pooled."""
        if state is not None and self._live is not None:
            self._of_workers[worker] = state
            for name in state.keys() - {"epsilon"}:
                rows = [gym_statistics.pooled(each[name]) for each in self._of_workers.values()]
                state = {**state, name: gym_statistics.stacked(rows)}
            self._noted = state
            self._live.write(state)

    def restore(self, state: State) -> None:
        """During a run, go back to earlier ones."""
        self._noted = state
        with suppress(EOFError, OSError):  # As in `state`.
            if self._live:
                self._live.write(state)

    def unnormalized(self, observations: Any) -> Observations:
        """The environment's observations as they were before the wrappers, unless others have reshaped them since."""
        state = normalization.for_observations(normalization.joined(None, self.state()))
        if state is None or np.shape(observations)[-len(shape := state["obs_rms"].mean.shape) :] != shape:
            return observations
        return np.asarray(normalization.detached(state).unnormalize_obs(observations), np.float32)


class InputCheck:
    """What ``predict`` makes of a caller's observations, when the model was trained on normalised ones."""

    def __init__(self, normalizes: bool | None = None):
        self.normalizes = normalizes  # `load`'s `normalize`.
        self._has_source = self._is_trusted = False
        self._calls = 0
        self._pooled: tuple[object, State | None] = None, None  # Gymnasium's statistics, and what they come to.
        self._wrappers: WeakSet[Any] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple[bool | None]]:
        return InputCheck, (self.normalizes,)

    def __call__(self, given: Observations, saved: State, own: VecNormalize | None) -> Observations:
        """:param own: The wrapper in the model's environment."""
        if (first := saved.get(normalization.GYMNASIUM)) is None or first is not self._pooled[0] or saved["norm_obs"]:
            self._pooled = first, normalization.for_observations(saved)
        if (state := self._pooled[1]) is None or self.normalizes is False:
            return given
        if self.normalizes:
            return normalization.detached(state).normalize_obs(self._raw(given, state, own))
        if (reason := self._why_raw(given, state)) and not any(_gave(each, given) for each in _alive(_WITH_LATEST)):
            raise ValueError(
                f"This model was trained on normalised observations, and these look raw: {reason}. Open it with "
                "`load(path, normalize=True)` to give it raw ones, take them from `model.get_env()`, or score it "
                "with `sb3_ext.evaluate`. If you normalise them yourself, open it with `normalize=False`."
            )
        return given

    def _raw(self, given: Observations, state: State, own: VecNormalize | None) -> Observations:
        """What was given, or if a wrapper has just normalised that, what the wrapper was given."""
        for values, seen in (pairs := _pairs(given, state)):
            if not _fits(values, seen):
                raise ValueError(f"The observation has shape {values.shape}, not {seen.mean.shape} or a batch of that")
        if not self._calls or not _may_be_raw(pairs, state):
            self._calls += 1
            if self._calls.bit_count() == 1:  # Looking for wrappers is slow, so it grows rarer.
                self._wrappers = WeakSet(_alive(_WITH_LATEST))
        wrapper = next((each for each in {own, *self._wrappers} if _gave(each, given)), None)
        if wrapper is None:
            return given
        if isinstance(given, dict):
            return given | {key: wrapper.old_obs[key].reshape(np.shape(given[key])) for key in wrapper.obs_rms}
        return np.reshape(vars(wrapper)["old_obs"], np.shape(given))

    def _why_raw(self, given: Observations, state: State) -> str | None:
        # A multiple of the statistics' size is a stack of frames. What else was added to them is unknown.
        pairs = [(values, seen) for values, seen in _pairs(given, state) if _is_stack(values, seen)]
        peak = max((float(np.abs(values).max()) for values, _ in pairs), default=0.0)
        if peak > state["clip_obs"] * (1 + 1e-6):
            return f"normalised ones are clipped at {state['clip_obs']:g}, and one is of size {peak:g}"
        if not pairs or (self._is_trusted and peak <= _RARE) or not all(_fits(*pair) for pair in pairs):
            return None
        count = pairs[0][1].count
        if count < 1 or not _may_be_raw(pairs, state):
            self._is_trusted = True
            return None
        if not (self._is_trusted or self._has_source):
            if not _alive(_WITH_LATEST if np.isfinite(state["clip_obs"]) else _WITH_LATEST + _GYMNASIUMS):
                return "this program has no wrapper that could have normalised them"
            self._has_source = True
        # An outlier may happen to lie where raw values do, but hardly the first ones, nor a whole batch.
        flat = np.hstack([values.reshape(-1, seen.mean.size) for values, seen in pairs])
        means = np.hstack([seen.mean.ravel() for _, seen in pairs])
        all_tell = (np.abs(flat) > np.maximum(_RARE, 2 * np.abs(flat - means))).any(axis=1).all()
        is_unlikely = all_tell and (not self._is_trusted or len(np.unique(flat, axis=0)) >= _TELLING_ROWS)
        if is_unlikely or peak > max(np.sqrt(count), 10):  # None of n values is sqrt(n) deviations from their mean.
            return f"they lie where the raw ones did, at a size of {peak:g}"
        self._calls += 1
        self._is_trusted |= self._calls >= _CALLS_TO_TRUST
        return None


Pairs = list[tuple[np.ndarray, RunningMeanStd]]


def _pairs(given: Any, state: State) -> Pairs:
    """Each normalised part of the observations, with its statistics."""
    if isinstance(state["obs_rms"], dict):
        return [(np.asarray(given[key]), seen) for key, seen in state["obs_rms"].items()]
    return [(np.asarray(given), state["obs_rms"])]


def _fits(values: np.ndarray, seen: RunningMeanStd) -> bool:
    return seen.mean.shape in (values.shape, values.shape[1:])


def _is_stack(values: np.ndarray, seen: RunningMeanStd) -> bool:
    size = np.prod(values.shape[-seen.mean.ndim :]) if seen.mean.ndim else 1
    return values.dtype.kind in "fiu" and values.size > 0 and size % seen.mean.size == 0


def _may_be_raw(pairs: Pairs, state: State) -> bool:
    limit = _RAW_DEVIATIONS**2
    return all((np.square(v - seen.mean) <= limit * (seen.var + state["epsilon"])).all() for v, seen in pairs)


def _alive(classes: tuple[type, ...]) -> list[Any]:
    """SB3 keeps no record of its wrappers, and ``evaluate_policy`` does not say where observations come from."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, classes)}
    return [each for each in objects if type(each) in kinds] if kinds else []


def _gave(wrapper: Any, given: Observations) -> bool:
    """Whether this is what a wrapper made of its latest observations, or of the only one."""
    if wrapper is None or "old_obs" not in vars(wrapper) or not vars(wrapper).get("norm_obs", True):
        return False
    latest = wrapper.normalize_obs(wrapper.old_obs)
    if isinstance(latest, dict) and isinstance(given, dict):
        return all(np.array_equal(latest[key].ravel(), np.ravel(given.get(key, ()))) for key in wrapper.obs_rms)
    return not isinstance(given, dict) and np.array_equal(np.ravel(latest), np.ravel(given))
