"""One interface to any expert, whether a controller or a trained model: asking it, and checking its answers."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import VectorEnv
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.action_structure import check_same_order
from sb3_ext.envs.actions import Actions
from sb3_ext.envs.masking import check_allowed
from sb3_ext.envs.observations import count_rows, map_observations, select_rows
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.utils.type_aliases import Observations


def reset_of(source: object) -> Callable[[], object] | None:
    """Return the method ``reset`` that clears a controller's state before each episode, or None if it has none.

    A bound method, such as ``pid.act``, stands for its object. An environment's own ``reset`` never counts.
    """
    controller = source.__self__ if inspect.ismethod(source) else source
    if isinstance(controller, type) and controller is not source:  # A class method has no instance to reset.
        return None
    if isinstance(controller, Env | VectorEnv | VecEnv):
        return None
    reset = getattr(controller, "reset", None)
    return reset if callable(reset) else None


class Expert:
    """Maps a batch of raw observations to actions in the form that the replay buffer stores.

    :param source: A function of a batch of observations, or anything with SB3's ``predict``.
    :param observation_space: The space of the observations that the expert is given.
    :param actions: The converter for the space that its answers must lie in.
    :param name: What error messages call the expert.
    :param normalize: Applies the statistics that the expert itself was trained under.
    """

    def __init__(
        self,
        source: Any,
        observation_space: spaces.Space,
        actions: Actions,
        name: str,
        normalize: Callable[[Observations], Observations] | None = None,
    ):
        self.source = source
        self.observation_space = observation_space
        self.actions = actions
        self.name = f"The expert `{name}`"
        self.normalize = normalize
        # Undoes Gymnasium's `NormalizeObservation` in the environment of the model that learns, if that has one.
        self.unnormalize: Callable[[Observations], Observations] | None = None

        self.predicts = hasattr(source, "predict")
        if not self.predicts and not callable(source):
            raise ValueError(
                "`expert` must be a function of a batch of observations, an object with `predict` or the path of a "
                f"saved model, not {source!r:.200}"
            )
        if isinstance(source, type) and reset_of(source) is not None:
            raise ValueError(f"{self.name} is a class. Pass an instance of it, as in `{source.__name__}()`.")
        if actions.structure is not None and isinstance(source, BaseAlgorithm):
            check_same_order(source.action_space, actions.structure.space)
        try:
            parameters = set(inspect.signature(getattr(source, "predict", source)).parameters)
        except ValueError:  # Some of Python's own functions have no signature.
            parameters = set()
        self.takes_masks = "action_masks" in parameters
        self.takes_state = self.predicts and "episode_start" in parameters
        self._state: object = None  # What `predict` last gave as its state, while the expert plays episodes.
        self.has_reset = reset_of(source) is not None
        self._copies = [source]  # A controller with `reset` has one for each environment.
        self._states_of_copies: dict[int, object] = {}

    def check_is_stateless(self) -> None:
        """Raise if the expert depends on an episode's past, since training asks about single steps in any order."""
        is_our_model = hasattr(self.source, "registration")
        has_memory = is_our_model and getattr(self.source, "memory", False)
        if has_memory or self.has_reset or isinstance(self.source, RecurrentPPO):
            what = "a `reset` method, and so a state" if self.has_reset else "a memory"
            raise ValueError(
                f"{self.name} has {what}. It cannot judge a step apart from its episode. Record its episodes "
                "with `sb3_ext.experts.record`, and pass them as `demonstrations`."
            )

    def ask(
        self, observations: Observations, masks: np.ndarray | None = None, starts: np.ndarray | None = None
    ) -> object:
        """Return the expert's own answer for a batch of raw observations, unchecked.

        :param masks: The allowed actions, which the expert gets if it takes ``action_masks``.
        :param starts: ``(B,)``, true where an episode starts. Pass this when the calls follow whole episodes, so that
            the expert can keep a state between them.
        """
        # Copy, in case the expert writes into its input, and drop the axis that SB3's buffers add to a `Discrete`.
        observations = map_observations(
            lambda array, space: np.array(array).reshape(-1, *space.shape), observations, self.observation_space
        )
        if self.unnormalize is not None:
            observations = self.unnormalize(observations)
        if self.normalize is not None:
            observations = self.normalize(observations)

        if masks is None and getattr(self.source, "use_masking", False):
            raise ValueError(
                f"{self.name} was trained with masks. It needs an environment with `action_masks()`, and the model "
                "that learns from it needs `use_masking=True`."
            )
        if self.has_reset and starts is not None:
            return self._ask_each_copy(observations, masks, starts)
        answer, self._state = self._call(self.source, observations, masks, self._state, starts)
        return answer

    def _call(
        self, source: Any, observations: Observations, masks: np.ndarray | None, state: Any, starts: np.ndarray | None
    ) -> tuple[object, object]:
        """Call the expert, or a copy of it, in the way that it takes. Return its answer and its next state."""
        keywords = {"action_masks": masks} if masks is not None and self.takes_masks else {}
        if not self.predicts:
            return source(observations, **keywords), state
        with already_normalized(source):
            if starts is None or not self.takes_state:
                return source.predict(observations, deterministic=True, **keywords)[0], state
            return source.predict(observations, deterministic=True, state=state, episode_start=starts, **keywords)

    def _ask_each_copy(self, observations: Observations, masks: np.ndarray | None, starts: np.ndarray) -> object:
        """Ask a controller with ``reset``. Each environment has a copy of its own, which gets batches of one row."""
        while len(self._copies) < len(starts):
            self._copies.append(self._independent_copy())
        answers = []
        for index, is_start in enumerate(starts):
            controller = self._copies[index]
            reset = reset_of(controller)
            if is_start and reset is not None:
                reset()
            row = slice(index, index + 1)
            row_masks = None if masks is None else masks[row]
            answer, self._states_of_copies[index] = self._call(
                controller, select_rows(observations, row), row_masks, self._states_of_copies.get(index), starts[row]
            )
            answers.append(self._as_one_row(answer))
        return map_observations(lambda *rows: np.concatenate(rows), *answers)

    def _independent_copy(self) -> object:
        """Copy a controller with ``reset``, so that two environments share no state."""
        advice = "Play it in a single environment, or make it an instance of a class that `copy.deepcopy` can copy."
        try:
            duplicate = deepcopy(self.source)
        except Exception as error:
            raise ValueError(f"{self.name} needs a copy for each environment: {error}. {advice}") from error
        # `deepcopy` returns a function itself, with whatever it has captured.
        if reset_of(duplicate) is reset_of(self.source):
            raise ValueError(f"{self.name} needs a copy for each environment, and a function has none. {advice}")
        return duplicate

    def _as_one_row(self, answer: object) -> Observations:
        """Check the answer for a batch of one, and copy it into arrays that can be joined with others."""
        self.actions.from_env(answer, 1, self.name)
        structure = self.actions.structure
        if structure is None:
            return np.array(answer).reshape(1, -1)
        return structure.by_key(structure.entries(answer, self.name))

    def __call__(self, observations: Observations, masks: np.ndarray | None = None) -> np.ndarray:
        """Return the expert's actions as the replay buffer stores them. Raise if one is invalid or not allowed."""
        answer = self.ask(observations, masks)
        actions = self.actions.from_env(answer, count_rows(observations), self.name)
        if masks is not None:
            check_allowed(self.actions.for_networks(actions), masks, self.name)
        return actions

    def fill(self, actions: np.ndarray, rows: np.ndarray, observations: Observations, masks: np.ndarray | None) -> None:
        """Write the expert's choices into a batch's ``actions``, where ``rows``, ``(B,)``, is true."""
        if rows.any():
            chosen = self(select_rows(observations, rows), None if masks is None else masks[rows])
            actions[rows] = self.actions.for_networks(chosen)
