"""The base of the continuous algorithms that have an actor and critics.

A critic learns either the mean return or its distribution. The head that is chosen here says which.
"""

from typing import ClassVar

import numpy as np
import torch as th

from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.policies.heads import CategoricalHead, Head, ScalarHead
from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.rules.ddpg import DDPGRule
from sb3_ext.utils.checks import Keywords, keywords
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts, Tensors


class WithCritics(ContinuousAlgorithm):
    """The base of DDPG, TD3, D4PG, SAC and TQC."""

    # What `policy_kwargs` gets unless the user gives the same key.
    _default_policy_kwargs: ClassVar[Keywords] = {}

    def _complete_settings(self) -> None:
        super()._complete_settings()
        for name, value in keywords(self._default_policy_kwargs).items():
            self.policy_kwargs.setdefault(name, value)

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        learns_only_mean = isinstance(self._head(), ScalarHead)
        if learns_only_mean and (settings.v_min, settings.v_max, settings.cvar_alpha) != (V_MIN, V_MAX, 1):
            raise ValueError("`v_min`, `v_max` and `cvar_alpha` are for a categorical critic: give `n_atoms`")
        if not learns_only_mean and settings.huber_delta is not None:
            raise ValueError(
                "`huber_delta` is for a critic that learns only the mean, without `n_atoms` or quantiles. Leave it out."
            )

    def _head(self) -> Head:
        settings = self._trainer.settings
        if settings.n_atoms is None:
            return ScalarHead()
        return CategoricalHead(settings.n_atoms, settings.v_min, settings.v_max)

    def _policy_options(self) -> Keywords:
        return {**super()._policy_options(), "n_atoms": self._trainer.settings.n_atoms}

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []

    def return_distribution(
        self, observation: Observations, actions: np.ndarray, *, state: MemoryState = None, episode_start: Starts = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the first critic's distribution of the return, as ``K`` possible returns and their probabilities.

        Both have shape ``(B, K)``, or ``(K,)`` for a single observation.

        :param observation: One observation or a batch, as for ``predict``.
        :param actions: One action for each observation, in the environment's units.
        :param state: With ``memory``, as for ``predict``.
        :param episode_start: With ``memory``, as for ``predict``.
        """
        inputs, is_batch = self._input_tensors(observation, state, episode_start)
        scaled_actions = self._action_tensor(actions, inputs, is_batch)
        rule = self._trainer.rule()
        assert isinstance(rule, DDPGRule)

        def distribution(inputs: Tensors, scaled_actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
            return rule.head.distribution(rule.first_outputs(inputs, scaled_actions))

        values, probabilities = rule.inspect(distribution, inputs, scaled_actions)
        if not is_batch:
            values = values[0]
            probabilities = probabilities[0]
        return self._trainer.return_scaling.in_env_units(values), probabilities
