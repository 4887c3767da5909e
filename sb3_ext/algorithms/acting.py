"""How a model chooses its actions in training: warm-up, then the explorer, action noise and the expert."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_ext._spaces import Observations, actions_for
from sb3_ext.algorithms.backends import Backends
from sb3_ext.algorithms.imitation import Imitation
from sb3_ext.exploration.explorer import Explorer, Step
from sb3_ext.exploration.param_noise import ParameterNoise
from sb3_ext.replay import any_buffer


def _is_users(method: Callable) -> bool:
    return not method.__module__.startswith(("stable_baselines3.", "sb3_contrib.", "sb3_ext."))


class Acting(Imitation, Backends):
    _space_kind: ClassVar[type[spaces.Space]]

    param_noise: bool
    param_noise_distance: Any
    param_noise_initial_std: float
    param_noise_factor: float
    param_noise_metric: Any
    explorer: Any
    noisy = False
    exploration_rate = 0.0
    _last_masks: np.ndarray | None = None
    # Saved, so that a resumed run can tell what it lacks.
    _had_noise_metric = False

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if isinstance(self.explorer, type) and issubclass(self.explorer, Explorer):
            self.explorer = self.explorer()
        if self.explorer is not None and not isinstance(self.explorer, Explorer):
            raise ValueError(f"`explorer` must be a sb3_ext.exploration.Explorer, not {self.explorer!r:.200}")
        if self.param_noise and (self.explorer is not None or self.noisy):
            raise ValueError(f"`param_noise` and `{'noisy' if self.noisy else 'explorer'}` exclude each other: use one")

    def _setup_acting(self) -> None:
        self._actions = actions_for(self.action_space)
        self._explorer = self._make_explorer()
        if not self.param_noise and (self.param_noise_distance is not None or self.param_noise_metric is not None):
            warnings.warn("`param_noise_distance` and `param_noise_metric` need `param_noise=True`", stacklevel=2)
        self._overrides_predict = _is_users(type(self).predict)  # SB3 collects through it.

    def _make_explorer(self) -> Explorer:
        if self.param_noise:
            discrete = self._space_kind is spaces.Discrete
            return ParameterNoise(self, self._networks()[0][0], self.param_noise_initial_std, discrete)
        return self.explorer or Explorer()

    def _before_first_step(self) -> None:
        self._check_backend()
        if self.param_noise and self._had_noise_metric and self.param_noise_metric is None:
            warnings.warn(
                "This model was trained with a `param_noise_metric`, which is not saved, and now goes on with the "
                "default distance. Pass it again when loading.",
                stacklevel=2,
            )
        super()._before_first_step()

    @abstractmethod
    def _choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:meth:`_policy_outputs` -> actions as stored."""

    @abstractmethod
    def _target_distance(self) -> float:
        """How far parameter noise should move the policy."""

    def _add_action_noise(self, actions: np.ndarray, action_noise: ActionNoise | None) -> np.ndarray:
        return actions

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same as the buffer stores them."""
        if not self._undisturbed:
            self._check_backend()
        masks = self._last_masks
        if self.num_timesteps < learning_starts and not self._pretrained_steps:
            actions = self._actions.random(self._rng, n_envs, masks)  # type: ignore[arg-type]
        elif self._overrides_predict and self.explorer is None and not self.param_noise:
            keywords = {} if masks is None else {"action_masks": masks}
            chosen = self.predict(self._last_obs, deterministic=False, **keywords)[0]  # type: ignore[arg-type]
            actions = self._actions.from_env(chosen, n_envs, "`predict`")
        else:
            progress, epsilon = self._current_progress_remaining, self.exploration_rate
            step = Step(self._last_obs, masks, n_envs, self.num_timesteps, progress, epsilon, self._rng, self)
            actions = self._explorer.act(step)
            if self.explorer is not None:
                actions = self._checked_exploration(actions, n_envs, f"The explorer `{type(self.explorer).__name__}`")
        actions = self._add_action_noise(actions, action_noise)
        if (expert := self._current_expert()) is not None:
            actions = self._let_expert_act(expert, actions, masks)
        return self._actions.to_env(actions), actions

    @abstractmethod
    def _checked_exploration(self, actions: Any, n_envs: int, source: str) -> np.ndarray:
        """A user's explorer's actions, as stored, or an error that names it."""

    def _greedy_actions(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if self._fused is None and masks is None and self._has_own_choice():
            return self._actions.from_env(self._predicted(observations), self.n_envs, "The policy")
        return self._choose(self._policy_outputs(observations, rng=self._rng if self.noisy else None), masks)

    def _has_own_choice(self) -> bool:
        """Whether a user's policy or network overrides a method that SB3 would choose actions through."""
        policy, network = type(self.policy), type(self._networks()[0][0])
        return any(map(_is_users, (policy.predict, policy._predict, getattr(network, "_predict", policy._predict))))

    def _predicted(self, observations: Observations) -> np.ndarray:
        return self.policy.predict(observations, deterministic=False)[0]

    def _probe_observations(self) -> tuple[Observations, Observations]:
        """Observations to measure parameter noise on: as the policy sees them, and raw."""
        if not self.replay_buffer.size():
            return self._last_obs, self._raw_observations()
        raw = any_buffer.sample_observations(self.replay_buffer, self.batch_size, self._rng)
        return raw if self._vec_normalize_env is None else self._vec_normalize_env.normalize_obs(raw), raw

    def _start_episode(self, env_index: int) -> None:
        self._explorer.reset(env_index)

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_actions", "_explorer", "_last_masks", "_overrides_predict"]
        return [*super()._excluded_save_params(), *rebuilt, "param_noise_metric"]

    def _saved_attributes(self) -> dict[str, Any]:
        had_metric = self._had_noise_metric or self.param_noise_metric is not None
        return {**super()._saved_attributes(), "_had_noise_metric": had_metric}
