"""The one object that holds a model's normalisation statistics, and knows what its ``predict`` is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ext.envs.layers import layers_of
from sb3_ext.normalization import gymnasium_wrappers, restoring, states, vec_normalize
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers, VecNormalizeObservation
from sb3_ext.normalization.moments import pooled, stacked
from sb3_ext.utils.type_aliases import Observations, State

# Gymnasium's statistics are copied this often during a run, in case Ctrl-C ends the processes that hold them.
_ROLLOUTS_PER_COPY = 256
_HOW_TO_CHOOSE = (
    "Open it with `load(path, normalize=True)` to give it raw observations, or with `normalize=False` if you "
    "normalise them yourself. Those from `model.get_env()` need neither, and nor does `sb3_ext.evaluate`."
)
_MODEL_GIVEN_NORMALIZED: ContextVar[object] = ContextVar("model_given_normalized", default=None)


@contextmanager
def already_normalized(model: object) -> Iterator[None]:
    """Tell a model's ``predict``, even through a user's override, that the caller has applied its statistics."""
    token = _MODEL_GIVEN_NORMALIZED.set(model)
    try:
        yield
    finally:
        _MODEL_GIVEN_NORMALIZED.reset(token)


class Normalization:
    """The statistics that a model was trained under, wherever they are at the moment.

    After a load without an environment they are in ``saved``. Once there is an environment, its wrappers have them.
    Gymnasium's are also kept as a copy, since their wrappers may live in processes that are gone when they are needed.
    """

    def __init__(self) -> None:
        self.saved: State | None = None
        self.vec_normalize: VecNormalize | None = None  # The one in the model's environment.
        self._gymnasium_copy: State | None = None
        self._gymnasium_wrappers: GymnasiumWrappers | None = None  # Only during a run.
        self._worker_states: dict[int, State] = {}
        # Whether `predict` is given raw observations. This is `load`'s `normalize`, and None if the user has not said.
        self.takes_raw: bool | None = None
        # Whether the user's own environment normalises, and not only a wrapper that the model has added to it.
        self.user_has_wrapper = True

    def __getstate__(self) -> State:
        return {**vars(self), "_gymnasium_copy": self.gymnasium_state(), "_gymnasium_wrappers": None}

    # ---- Reading

    def state(self) -> State | None:
        """All the statistics, as a file holds them. None if the model was trained under no such wrapper."""
        return self.saved or states.joined(self.vec_normalize, self.gymnasium_state())

    def gymnasium_state(self) -> State | None:
        """The statistics of Gymnasium's wrappers in the model's environment."""
        if self._gymnasium_wrappers:
            with suppress(EOFError, OSError):  # Ctrl-C has ended their processes, so the last copy counts.
                self._gymnasium_copy = self._gymnasium_wrappers.read()
        return self._gymnasium_copy

    def observation_state(self) -> State | None:
        """The state of one ``VecNormalize`` that does all that was done to observations. None if nothing was."""
        return states.for_observations(self.state())

    def normalizer(self) -> Callable[[Observations], Observations] | None:
        """The function from raw observations to those that the networks take. None if they are the same."""
        if self.vec_normalize is not None and type(self.vec_normalize) is not VecNormalize:
            return self.vec_normalize.normalize_obs  # A subclass may have its own way.
        state = self.observation_state()
        return None if state is None else vec_normalize.without_env(state).normalize_obs

    def normalize(self, observations: Observations) -> Observations:
        """Apply the statistics of this moment to raw observations."""
        normalizer = self.normalizer()
        return observations if normalizer is None else normalizer(observations)

    def undo_gymnasium(self, observations: Any) -> Observations:
        """Give observations as they were before Gymnasium's wrappers, unless others have reshaped them since."""
        state = states.for_observations(states.joined(None, self.gymnasium_state()))
        if state is None:
            return observations
        shape = state["obs_rms"].mean.shape
        if np.shape(observations)[-len(shape) :] != shape:
            return observations
        return np.asarray(vec_normalize.without_env(state).unnormalize_obs(observations), np.float32)

    # ---- Changing the environment

    def load(self, state: State | None) -> None:
        """Take a file's statistics, which wait in ``saved`` until there is an environment."""
        self.saved = None if state is None else states.checked(state)
        self.user_has_wrapper = self.observation_state() is None

    def give_to(self, env: VecEnv, resets: bool) -> VecEnv:
        """Return ``env`` normalising with these statistics. Call ``follow`` once the model has accepted the result.

        :param resets: Whether the episodes start again.
        """
        state = self.state()
        return env if state is None else restoring.with_statistics(env, state, resets)

    def follow(self, env: VecEnv | None, given: VecEnv | None = None) -> None:
        """From now on, take the statistics from the wrappers in ``env``.

        :param given: The environment as the user gave it, if ``give_to`` has made ``env`` of it.
        """
        if env is not None:
            self.saved = None
            self.vec_normalize = unwrap_vec_normalize(env)
        if given is not None:
            self.user_has_wrapper = len(_observation_wrappers(env)) == len(_observation_wrappers(given))
        wrappers = GymnasiumWrappers(env)
        self._gymnasium_copy = wrappers.read()
        if self._gymnasium_wrappers is not None:
            self._gymnasium_wrappers = wrappers

    # ---- During a run

    @contextmanager
    def learning(self, env: VecEnv | None) -> Iterator[None]:
        """Go around a run: let the wrappers that a load added update their statistics, and keep track of those."""
        self._gymnasium_wrappers = GymnasiumWrappers(env)
        self._worker_states = {}
        try:
            with vec_normalize.learning(self.vec_normalize), gymnasium_wrappers.learning(env):
                yield
        finally:
            self.gymnasium_state()
            self._gymnasium_wrappers = None

    def copy_if_due(self, n_rollouts: int) -> None:
        """Copy Gymnasium's statistics now and then; more often early on, when they change fastest."""
        if n_rollouts % _ROLLOUTS_PER_COPY == 0 or n_rollouts.bit_count() == 1:
            self.gymnasium_state()

    def pool_worker(self, worker: int, state: State | None) -> None:
        """Take in a worker's ``gymnasium_state``. Where workers play, the model's own wrappers see nothing."""
        if state is None or self._gymnasium_wrappers is None:
            return
        self._worker_states[worker] = state
        merged = dict(state)
        for kind in state.keys() - {"epsilon"}:
            merged[kind] = stacked([pooled(each[kind]) for each in self._worker_states.values()])
        self._gymnasium_copy = merged
        self._gymnasium_wrappers.write(merged)

    def restore(self, state: State, env: VecEnv | None) -> None:
        """Go back to an earlier ``state()`` of the same run, here and in the wrappers of the model's ``env``."""
        if self.vec_normalize is not None:
            current = vec_normalize.running_means(vars(self.vec_normalize))
            for own, earlier in zip(current, vec_normalize.running_means(state), strict=True):
                vars(own).update(deepcopy(vars(earlier)))
        if state.get(states.GYMNASIUM) is not None:
            self._gymnasium_copy = state[states.GYMNASIUM]
            with suppress(EOFError, OSError):  # As in `gymnasium_state`.
                GymnasiumWrappers(env).write(state[states.GYMNASIUM])

    # ---- What `predict` is given

    def for_networks(self, given: Observations, model: Any) -> Observations:
        """Normalise the observations given to ``predict`` if they are raw, or raise if that cannot be known.

        The values do not show whether they are raw, so ``load``'s argument ``normalize`` decides. Without it, they
        count as normalised if the user's own environment normalises, as in SB3. The latest observations from the
        model's environment always count as normalised.
        """
        has_statistics = self.saved is not None or self.vec_normalize is not None or self._gymnasium_copy is not None
        if not has_statistics or self.takes_raw is False or _MODEL_GIVEN_NORMALIZED.get() is model:
            return given
        if self.takes_raw is None and self.user_has_wrapper:
            self._refuse_beyond_clipping(given)
            return given
        if _is_latest_output(model.env, given):
            return given
        if self.takes_raw is None:
            raise ValueError(
                "This model was trained on normalised observations, and cannot know whether these are raw. "
                + _HOW_TO_CHOOSE
            )

        # The user has said that they are raw.
        state = self.observation_state()
        if state is None:
            return given
        for values, moments in _normalized_parts(given, state):
            if not _has_shape_of(values, moments):
                raise ValueError(
                    f"The observation has shape {values.shape}, not {moments.mean.shape} or a batch of that"
                )
        return self.normalize(given)

    def _refuse_beyond_clipping(self, given: Observations) -> None:
        """Raise for a value that ``VecNormalize`` would have clipped, since that one is certainly not normalised."""
        wrapper = self.vec_normalize
        if type(wrapper) is not VecNormalize or not wrapper.norm_obs:
            return
        for values, moments in _normalized_parts(given, vars(wrapper)):
            if not _has_shape_of(values, moments):  # Another wrapper has reshaped them, and may have added anything.
                continue
            largest = np.abs(values).max(initial=0)
            if largest > wrapper.clip_obs * (1 + 1e-6):
                raise ValueError(
                    f"This model takes normalised observations, which are clipped at {wrapper.clip_obs:g}, and one of "
                    f"these has size {largest:g}. " + _HOW_TO_CHOOSE
                )


def normalization_of(model: Any) -> Normalization:
    """The statistics of one of our models, or the present ones of SB3's. Anything else, such as a rule, has none."""
    own = getattr(getattr(model, "_trainer", None), "normalization", None)
    if isinstance(own, Normalization):
        return own
    normalization = Normalization()
    if hasattr(model, "get_vec_normalize_env"):
        normalization.follow(model.get_env())
        normalization.vec_normalize = model.get_vec_normalize_env()
    return normalization


def _observation_wrappers(env: VecEnv | None) -> list[Any]:
    """List the vector wrappers in ``env`` that normalise observations, from the outside in."""
    return [
        layer
        for layer in layers_of(env)
        if isinstance(layer, VecNormalizeObservation) or (isinstance(layer, VecNormalize) and layer.norm_obs)
    ]


def _is_latest_output(env: VecEnv | None, given: Observations) -> bool:
    """Whether the normalising wrapper in ``env`` has just given exactly these observations, or this only one."""
    wrappers = _observation_wrappers(env)
    if not wrappers or "old_obs" not in vars(wrappers[0]):
        return False
    wrapper = wrappers[0]
    latest = wrapper.normalize_obs(wrapper.old_obs)
    if isinstance(latest, dict) and isinstance(given, dict):
        return all(np.array_equal(latest[key].ravel(), np.ravel(given.get(key, ()))) for key in wrapper.obs_rms)
    return not isinstance(given, dict) and np.array_equal(np.ravel(latest), np.ravel(given))


def _normalized_parts(given: Any, state: State) -> list[tuple[np.ndarray, RunningMeanStd]]:
    """Pair each part of the observations that is normalised with its moments."""
    if isinstance(state["obs_rms"], dict):
        return [(np.asarray(given[key]), moments) for key, moments in state["obs_rms"].items()]
    return [(np.asarray(given), state["obs_rms"])]


def _has_shape_of(values: np.ndarray, moments: RunningMeanStd) -> bool:
    """Whether ``values`` are one observation or a batch of the shape that these moments describe."""
    return moments.mean.shape in (values.shape, values.shape[1:])
