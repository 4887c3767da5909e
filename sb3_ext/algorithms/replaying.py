"""A model's replay buffer: building it, sampling from it, and its files."""

from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms.imitation import Imitation
from sb3_ext.replay import any_buffer
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import OPTIONS as BUFFER_OPTIONS
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.demonstrations import demonstration_buffer
from sb3_ext.saving import buffer_files
from sb3_ext.saving.archive import Source


class Replaying(Imitation):
    prioritized: bool
    priority_alpha: float
    priority_beta: Any
    priority_eps: float
    use_masking = False
    _sb3_rng: np.random.RandomState

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._check_buffer_options(self.replay_buffer_class or ReplayBuffer)

    def _check_buffer_options(self, buffer_class: type) -> None:
        if issubclass(buffer_class, ReplayBuffer):
            for name in self.replay_buffer_kwargs.keys() & set(BUFFER_OPTIONS):
                raise ValueError(f"Pass `{name}` to {type(self).__name__} itself, not in `replay_buffer_kwargs`")
            return
        asked = {
            "prioritized": self.prioritized,
            "n_steps": self.n_steps > 1 and self.replay_buffer_kwargs.get("n_steps") != self.n_steps,
            "use_masking": self.use_masking,
            "demonstrations": self.demonstrations is not None,
        }
        if names := [f"`{name}`" for name, is_set in asked.items() if is_set]:
            raise ValueError(
                f"`replay_buffer_class={buffer_class.__name__}` cannot honour {' or '.join(names)}. "
                "Drop the option, or leave `replay_buffer_class` unset to use sb3_ext's buffer."
            )

    @cached_property
    def replay_buffer(self) -> Any:  # type: ignore[override]
        """Built at first use, so that a model loaded to predict needs neither the memory nor, for HER, an env."""
        buffer = self._empty_buffer()
        if self.demonstrations is not None:
            buffer.demonstrations = demonstration_buffer(self.demonstrations, buffer)
        return buffer

    def _empty_buffer(self) -> Any:
        keywords, buffer_class = dict(self.replay_buffer_kwargs), self.replay_buffer_class or ReplayBuffer
        if issubclass(buffer_class, ReplayBuffer):
            keywords.update({name: getattr(self, name) for name in BUFFER_OPTIONS})
        elif issubclass(buffer_class, HerReplayBuffer):
            if self.env is None:
                raise ValueError("HerReplayBuffer needs the environment: pass `env=` when loading the model")
            keywords["env"] = self.env
        keywords.update(device=self.device, n_envs=self.n_envs, optimize_memory_usage=self.optimize_memory_usage)
        return buffer_class(self.buffer_size, self.observation_space, self.action_space, **keywords)

    def save_replay_buffer(self, path: Source) -> None:
        """Save the filled rows, priorities and demonstrations. A failed save leaves an earlier file whole.

        :param path: A path (``.pkl`` is added if it has no suffix, as in SB3) or a binary file object.
        """
        self._finish_step()
        buffer_files.save(self.replay_buffer, path)

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True, *, allow_pickle: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. The model's own ``n_steps``, ``gamma`` and priorities apply.

        :param path: A path or a binary file object.
        :param truncate_last_traj: For HER, end the last episode. ``False`` if the environment is still in it.
        :param allow_pickle: ``False`` refuses pickled buffers: SB3's, and those of your own buffer class.
        """
        self._finish_step()
        buffer = buffer_files.load(path, self._empty_buffer(), allow_pickle)
        self._check_buffer_options(type(buffer))
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        if self.demonstrations is not None:
            # The file's copy of the same demonstrations has their priorities; other ones give way to the model's.
            own, saved = demonstration_buffer(self.demonstrations, buffer), buffer.demonstrations
            same = saved and all(np.array_equal(getattr(own, n), getattr(saved, n)) for n in ("actions", "rewards"))
            buffer.demonstrations = saved if same else own
        self.replay_buffer = buffer

    def _sample_batch(self, batch_size: int) -> Batch:
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        if isinstance(buffer, ReplayBuffer):
            buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
            if self.prioritized:
                buffer.beta = self._beta()
                self.logger.record("train/priority_beta", buffer.beta)
        if any_buffer.samples_as_ours(buffer):
            share = 1 if self._pretraining else self.demo_ratio
            return buffer._sample_batch(batch_size, normalizer, self._sb3_rng, buffer.beta, share)
        if self.use_masking or self._has_demonstrations():
            raise ValueError("A buffer with its own `sample` cannot honour `use_masking` or `demonstrations`")
        return any_buffer.batch_from_samples(buffer, batch_size, normalizer, self.gamma, self.expert is not None)

    def _beta(self) -> float:
        if callable(self.priority_beta):
            return self._scheduled(self.priority_beta)
        return 1 - (1 - self.priority_beta) * self._current_progress_remaining
