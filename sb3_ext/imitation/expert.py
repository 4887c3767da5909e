"""A live expert: asking it, and checking its answers."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib import RecurrentPPO

from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.masking import check_allowed
from sb3_ext.envs.observations import count, map_observations, take
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.utils.type_aliases import Observations


class Expert:
    """Maps raw observations to actions as the buffer stores them.

    :param source: A function of a batch of observations, or anything with SB3's ``predict``.
    :param observation_space: The space of what it observes.
    :param action_space: The space that its answers must lie in.
    :param name: What errors call it.
    :param normalize: Applies the statistics that the expert itself was trained under.
    """

    def __init__(
        self,
        source: Any,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        name: str,
        normalize: Callable[[Observations], Observations] | None = None,
    ):
        self.observation_space = observation_space
        self.source, self.normalize = source, normalize
        # Takes back what Gymnasium's wrapper did in the pupil's environment.
        self.unnormalize: Callable[[Observations], Observations] | None = None
        self.actions = actions_for(action_space)
        self.name = f"The expert `{name}`"
        self.predicts = hasattr(source, "predict")
        if not self.predicts and not callable(source):
            raise ValueError(
                "`expert` must be a function of a batch of observations, an object with `predict` or the path of a "
                f"saved model, not {source!r:.200}"
            )
        try:
            names = set(inspect.signature(getattr(source, "predict", source)).parameters)
        except ValueError:  # Some built-in functions have no signature.
            names = set()
        self.takes_masks, self.takes_state = "action_masks" in names, self.predicts and "episode_start" in names
        self._state: object = None

    def check_forgetful(self) -> None:
        """In training it is asked about single steps, in any order."""
        is_ours = hasattr(self.source, "registration")
        if (is_ours and getattr(self.source, "memory", False)) or isinstance(self.source, RecurrentPPO):
            raise ValueError(
                f"{self.name} has a memory, so it cannot judge a step apart from its episode. Record its episodes "
                "with `sb3_ext.experts.record`, and pass them as `demonstrations`."
            )

    def ask(
        self, observations: Observations, masks: np.ndarray | None = None, starts: np.ndarray | None = None
    ) -> object:
        """The expert's own answer, unchecked. With ``starts``, it is playing episodes, and may remember them."""
        # A copy, in case the expert writes into it, and without the axis that SB3's buffers add to a Discrete.
        observations = map_observations(
            lambda array, space: np.array(array).reshape(-1, *space.shape), observations, self.observation_space
        )
        if self.unnormalize is not None:
            observations = self.unnormalize(observations)
        if self.normalize is not None:
            observations = self.normalize(observations)
        keywords = {"action_masks": masks} if masks is not None and self.takes_masks else {}
        if masks is None and getattr(self.source, "use_masking", False):
            raise ValueError(
                f"{self.name} was trained with masks. It needs an environment with `action_masks()`, and a pupil with "
                "`use_masking=True`."
            )
        if self.predicts:
            with already_normalized(self.source):
                if starts is not None and self.takes_state:
                    memory = {"state": self._state, "episode_start": starts}
                    actions, self._state = self.source.predict(observations, deterministic=True, **memory, **keywords)
                    return actions
                return self.source.predict(observations, deterministic=True, **keywords)[0]
        return self.source(observations, **keywords)

    def __call__(self, observations: Observations, masks: np.ndarray | None = None) -> np.ndarray:
        actions = self.actions.from_env(self.ask(observations, masks), count(observations), self.name)
        if masks is not None:
            check_allowed(self.actions.for_networks(actions), masks, self.name)
        return actions

    def fill(self, actions: np.ndarray, rows: np.ndarray, observations: Any, masks: np.ndarray | None) -> None:
        """Write its choices into the marked ``rows`` of a batch's ``actions``."""
        if rows.any():
            answer = self(take(observations, rows), None if masks is None else masks[rows])
            actions[rows] = self.actions.for_networks(answer)
