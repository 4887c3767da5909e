"""What the classes with an actor and critics share."""

from typing import ClassVar

import numpy as np

from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.policies.heads import CategoricalHead, Head, ScalarHead
from sb3_ext.policies.scale import V_MAX, V_MIN
from sb3_ext.rules.ddpg import DDPGRule
from sb3_ext.utils.checks import Keywords, keywords
from sb3_ext.utils.type_aliases import Observations, Recalled, Starts


class WithCritics(ContinuousAlgorithm):
    _default_policy_kwargs: ClassVar[Keywords] = {}

    def _complete_settings(self) -> None:
        super()._complete_settings()
        self.policy_kwargs.update(keywords(self._default_policy_kwargs) | self.policy_kwargs)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        is_scalar = isinstance(self._head(), ScalarHead)
        if is_scalar and (settings.v_min, settings.v_max, settings.cvar_alpha) != (V_MIN, V_MAX, 1):
            raise ValueError("`v_min`, `v_max` and `cvar_alpha` are for a categorical critic: give `n_atoms`")
        if not is_scalar and settings.huber_delta is not None:
            raise ValueError("`huber_delta` is for a critic that learns only the mean, without `n_atoms` or quantiles")

    def _head(self) -> Head:
        settings = self._trainer.settings
        return CategoricalHead(settings.n_atoms, settings.v_min, settings.v_max) if settings.n_atoms else ScalarHead()

    def _policy_options(self) -> Keywords:
        return {**super()._policy_options(), "n_atoms": self._trainer.settings.n_atoms}

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []

    def return_distribution(
        self, observation: Observations, actions: np.ndarray, *, state: Recalled = None, episode_start: Starts = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first critic's returns and their probabilities: each ``(B, K)``, or ``(K,)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One for each observation, in the environment's units.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: Likewise.
        """
        rule, inputs, is_batch = self._inspect_actions(observation, actions, state, episode_start)
        assert isinstance(rule, DDPGRule)
        values, probabilities = rule.inspect(lambda *batch: rule.head.distribution(rule.first_outputs(*batch)), *inputs)
        if not is_batch:
            values = values[0]
            probabilities = probabilities[0]
        return self._trainer.scaling.in_env_units(values), probabilities
