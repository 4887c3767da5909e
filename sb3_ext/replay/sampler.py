"""Batches for a rule, from any buffer and its demonstrations, and the way back for their priorities."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.schedules import _value_at
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Random


class Sampler:
    """It serves until the buffer or the normalising wrapper is replaced."""

    def __init__(self, buffer: Any, normalizer: VecNormalize | None, settings: Settings, rng: Random):
        self.buffer, self.normalizer, self.settings, self.rng = buffer, normalizer, settings, rng
        self.demonstrations: Any = getattr(buffer, "demonstrations", None)
        self._is_direct = any_buffer.samples_as_ours(buffer)
        asked = {
            "use_masking": settings.use_masking,
            "recency": settings.recency,
            "demonstrations": self.demonstrations,
        }
        for name in (name for name, value in asked.items() if value and not self._is_direct):
            raise ValueError(f"A buffer with its own `sample` cannot honour `{name}`")
        building.check_buffer(buffer, settings)
        if isinstance(buffer, ReplayBuffer):
            buffer.n_steps, buffer.gamma, buffer.recency = settings.n_steps, settings.discount, settings.recency

    def follow_schedules(self) -> float | None:
        """Before a round of updates. Gives the exponent of the importance weights, if there are any."""
        buffer, settings = self.buffer, self.settings
        if callable(settings.gamma):
            building.apply_setting(buffer, settings, "gamma")
        if not settings.prioritized or not isinstance(buffer, ReplayBuffer):
            return None
        beta, progress = settings.priority_beta, settings.progress_remaining
        buffer.beta = _value_at(beta, progress) if callable(beta) else 1 - (1 - beta) * progress
        return buffer.beta

    def sample(self, size: int, only_demonstrations: bool = False) -> Batch:
        """The demonstrations' share comes first, and has negative indices."""
        buffer, settings = self.buffer, self.settings
        if not self._is_direct:
            needs_raw = settings.expert is not None
            return any_buffer.batch_from_samples(buffer, size, self.normalizer, settings.discount, needs_raw)
        if self.demonstrations is None or not (
            share := 1 if only_demonstrations or not buffer.size() else settings.demo_ratio
        ):
            return buffer._sample_batch(size, self.normalizer, self.rng, buffer.beta)
        self.demonstrations.n_steps, self.demonstrations.gamma = settings.n_steps, settings.discount
        count = max(round(share * size), 1)
        batch = self.demonstrations._sample_batch(count, self.normalizer, self.rng, buffer.beta)
        batch.indices = ~batch.indices
        if count == size:
            return batch
        return batch.join(buffer._sample_batch(size - count, self.normalizer, self.rng, buffer.beta))

    def update_priorities(self, batch: Batch, priorities: np.ndarray) -> None:
        if batch.indices is not None:
            self.buffer.update_priorities(batch.indices, priorities)
