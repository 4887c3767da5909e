"""A2C's trainer. It keeps the rollout that is being collected, so that a run can stop in it and go on."""

import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.envs.observations import map_observations
from sb3_ext.rules.a2c import ActorCriticRule
from sb3_ext.training.base import BaseTrainer
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

_COLUMNS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs")
_SDE_NOISE = ("exploration_mat", "exploration_matrices")


class OpenRollout(Stateful):
    def __init__(self) -> None:
        self.epsilons: np.ndarray | None = None
        self._buffer: RolloutBuffer | None = None
        self._distribution: object = None
        self._saved: State | None = None

    def open(self, buffer: RolloutBuffer, policy: BasePolicy, length: int, steps_taken: int) -> bool:
        """Whether a rollout of ``steps_taken`` steps goes on in ``buffer``. If not, that is emptied for a new one."""
        saved, self._saved = self._saved, None
        goes_on = buffer is self._buffer and 0 < steps_taken == buffer.pos
        self._buffer, self._distribution = buffer, getattr(policy, "action_dist", None)
        if goes_on:
            return True
        saved = saved if saved is not None and len(saved["rewards"]) == steps_taken else None
        buffer.buffer_size = length if saved is None else max(length, steps_taken)
        buffer.reset()
        if saved is None:
            return False
        for name in _COLUMNS:
            map_observations(lambda to, rows: np.copyto(to[:steps_taken], rows), getattr(buffer, name), saved[name])
        buffer.pos, buffer.full, self.epsilons = steps_taken, steps_taken == buffer.buffer_size, saved["epsilons"]
        for name in saved.keys() & _SDE_NOISE:
            setattr(self._distribution, name, th.as_tensor(saved[name], device=policy.device))
        return True

    def close(self) -> None:
        self._buffer = None

    def bootstrap_last_step(self, values: np.ndarray) -> None:
        """Add to the last step's rewards, as a time limit does."""
        if self._buffer is not None and self._buffer.pos:
            self._buffer.rewards[self._buffer.pos - 1] += values

    def get_state(self) -> State:
        buffer = self._buffer
        if buffer is None or not buffer.pos:
            return {"steps": self._saved}
        rows = {name: map_observations(lambda array: array[: buffer.pos], getattr(buffer, name)) for name in _COLUMNS}
        noise = {name: getattr(self._distribution, name, None) for name in _SDE_NOISE}
        rows |= {name: matrix.detach().cpu().numpy() for name, matrix in noise.items() if matrix is not None}
        return {"steps": {**rows, "epsilons": self.epsilons}}

    def set_state(self, state: State) -> None:
        self._saved = state.get("steps")


class OnPolicyTrainer(BaseTrainer[ActorCriticRule]):
    env_spec: EnvSpec | None = None  # How A3C's environment was made, if from an id.

    def __init__(self) -> None:
        super().__init__(ActorCriticRule)
        self.open_rollout = OpenRollout()

    def what_cannot_skip_gaps(self) -> str:
        return "A2C"

    def last_values(self) -> th.Tensor:
        """Of the states that the environments stand in."""
        if self.observations is None:
            return th.zeros(self.n_envs, 1)
        return th.from_numpy((rule := self.rule()).engine.run(rule.values, self.observations))

    def cut_episodes(self) -> None:
        if self.driver.steps:
            values = self.settings.discount * self.last_values().numpy().ravel()
            self.open_rollout.bootstrap_last_step(values * ~self.episode_starts)
        self.episode_starts = np.ones(self.n_envs, bool)
