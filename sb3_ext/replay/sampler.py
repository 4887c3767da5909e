"""The trainer's way to its replay buffer: batches come out, and their new priorities go back in.

The sampler hides which buffer the model has. From the built-in one it takes NumPy arrays directly, and mixes in the
demonstrations. From any other it draws through the buffer's own ``sample``.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.schedules import schedule_value
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Random


class Sampler:
    """Draws batches for an update rule. Make a new sampler when the buffer or the ``VecNormalize`` is replaced.

    :param buffer: Any SB3 replay buffer. A ``ValueError`` is raised if it cannot do what ``settings`` ask for.
    :param normalizer: The wrapper whose statistics normalise each batch, if there is one.
    :param demo_n_steps: How many rewards a target from the demonstrations sums. By default it is ``n_steps``.
    """

    def __init__(
        self,
        buffer: Any,
        normalizer: VecNormalize | None,
        settings: Settings,
        rng: Random,
        demo_n_steps: int | None = None,
    ):
        self.buffer = buffer
        self.normalizer = normalizer
        self.settings = settings
        self.rng = rng
        self.demo_n_steps = demo_n_steps or settings.n_steps
        self.demonstrations: Any = getattr(buffer, "demonstrations", None)
        self._has_built_in_sampling = any_buffer.has_built_in_sampling(buffer)

        if not self._has_built_in_sampling:
            self._reject_options_of_built_in_sampling()
        building.check_buffer(buffer, settings)
        if isinstance(buffer, ReplayBuffer):
            buffer.n_steps = settings.n_steps
            buffer.gamma = settings.discount
            buffer.recency = settings.recency

    def _reject_options_of_built_in_sampling(self) -> None:
        """Raise if an option is in use that a buffer's own ``sample`` would ignore."""
        options = {
            "use_masking": self.settings.use_masking,
            "recency": self.settings.recency,
            "demonstrations": self.demonstrations,
        }
        for name, value in options.items():
            if value:
                raise ValueError(
                    f"A buffer with its own `sample` cannot honour `{name}`. Drop the option, or use sb3_ext's "
                    "`ReplayBuffer` without overriding `sample` or `_get_samples`."
                )

    def follow_schedules(self) -> float | None:
        """Give the buffer the present ``gamma`` and ``priority_beta``. Call this before a round of updates.

        :return: The exponent ``beta`` of the importance weights, or None if the built-in priorities are not in use.
        """
        buffer = self.buffer
        settings = self.settings
        if callable(settings.gamma):
            building.apply_setting(buffer, settings, "gamma")
        if not settings.prioritized or not isinstance(buffer, ReplayBuffer):
            return None

        beta = settings.priority_beta
        if callable(beta):
            buffer.beta = schedule_value(beta, settings.progress_remaining)
        else:  # A number is where beta starts. It rises linearly to 1 over the run (Schaul et al. 2016).
            buffer.beta = 1 - (1 - beta) * settings.progress_remaining
        return buffer.beta

    def sample(self, size: int, only_demonstrations: bool = False) -> Batch:
        """Draw a batch of ``size`` transitions. Those from demonstrations come first, and have negative indices."""
        buffer = self.buffer
        settings = self.settings
        if not self._has_built_in_sampling:
            needs_raw = settings.expert is not None  # An expert is asked about observations before normalisation.
            return any_buffer.batch_from_samples(buffer, size, self.normalizer, settings.discount, needs_raw)

        demonstrations = self.demonstrations
        if demonstrations is None:
            demo_share = 0.0
        elif only_demonstrations or not buffer.size():
            demo_share = 1.0
        else:
            demo_share = settings.demo_ratio
        if not demo_share:
            return buffer._sample_batch(size, self.normalizer, self.rng, buffer.beta)

        demonstrations.n_steps = self.demo_n_steps
        demonstrations.gamma = settings.discount
        n_demonstrated = max(round(demo_share * size), 1)
        demonstrated = demonstrations._sample_batch(n_demonstrated, self.normalizer, self.rng, buffer.beta)
        demonstrated.indices = ~demonstrated.indices  # Slot i becomes -i - 1, so that slot 0 is negative too.
        if n_demonstrated == size:
            return demonstrated
        collected = buffer._sample_batch(size - n_demonstrated, self.normalizer, self.rng, buffer.beta)
        return demonstrated.join(collected)

    def update_priorities(self, batch: Batch, priorities: np.ndarray) -> None:
        """Give the transitions of ``batch`` their new ``priorities`` ``(B,)``, if the buffer said which they are."""
        if batch.indices is not None:
            self.buffer.update_priorities(batch.indices, priorities)
