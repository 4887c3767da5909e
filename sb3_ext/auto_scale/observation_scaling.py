"""The observations of ``auto_scale`` in training: feeding the policy's statistics, and checking them now and then."""

import math
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

from sb3_ext.envs.observations import map_observations
from sb3_ext.policies.observation_scale import ObservationScale
from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.replay.batch import Transition
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

# A buffer is counted in pieces of this many rows, which bounds the RAM that the copies take.
_ROWS_AT_ONCE = 4096
# The statistics are checked against a sample whenever the number of steps has grown by this factor.
_CHECK_GROWTH = 1.25
# The sample has this many observations, or fewer if they would have more than so many entries in all.
_SAMPLE_ROWS = 4096
_SAMPLE_ENTRIES = 2**22
_FEWEST_SAMPLE_ROWS = 100

# Each update may ask for a checksum. New demonstrations always come in a new buffer, so each buffer is read only once.
_checksums: WeakKeyDictionary[ReplayBuffer, int] = WeakKeyDictionary()


class ObservationScaling(Stateful):
    """Keeps a policy's ``ObservationScale`` up to date. Without ``auto_scale`` there is none, and nothing is done."""

    state_names = ("n_steps", "demonstrations_seen", "next_check")

    def __init__(self) -> None:
        self.scale: ObservationScale | None = None
        self.n_steps = 0  # Those whose observations have been counted.
        self.demonstrations_seen = 0  # The checksum of the demonstrations that were counted last.
        self.next_check = 0.0  # A value of `n_steps`.

    def get_state(self) -> State:
        return {} if self.scale is None else super().get_state()

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if state and "n_steps" not in state:  # Earlier releases had no such key. Their steps must not count twice.
            self.n_steps = max(int(self.next_check / _CHECK_GROWTH), 1)

    def add_step(self, transition: Transition, gaps: np.ndarray | None = None) -> None:
        """Count the observations of one step of each environment. ``gaps`` marks those that took an autoreset step."""
        if self.scale is None:
            return
        self.scale.add_observations(transition.observations)
        self.n_steps += len(transition.dones)
        if gaps is not None:
            self.n_steps -= int(np.count_nonzero(gaps))

    def add_rollout(self, buffer: RolloutBuffer) -> None:
        """Count the observations of an on-policy algorithm's full buffer."""
        if self.scale is None:
            return
        observations = map_observations(lambda column: column.reshape(-1, *column.shape[2:]), buffer.observations)
        self.scale.add_observations(observations)
        self.n_steps += buffer.size() * buffer.n_envs
        self.check_observations(buffer)

    def catch_up(self, buffer: ReplayBuffer) -> None:
        """Count what came by another way than collection: demonstrations, or a buffer that a new model was given."""
        if self.scale is None:
            return
        if self.n_steps == 0 and buffer.size() > 0:
            self._add_buffer(self.scale, buffer)
        demonstrations = getattr(buffer, "demonstrations", None)
        if demonstrations is None:
            return
        checksum = _checksum(demonstrations, self.scale)
        if checksum != self.demonstrations_seen:
            self.demonstrations_seen = checksum
            self._add_buffer(self.scale, demonstrations)

    def _add_buffer(self, scale: ObservationScale, buffer: ReplayBuffer) -> None:
        rows = oldest_first(buffer)[0]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            for env in range(buffer.n_envs):
                slots = (rows[start : start + _ROWS_AT_ONCE], env)
                parts: Any = {key: _stored(buffer, key)[slots] for key in scale.spans}
                scale.add_observations(parts.get(None, parts))
        self.n_steps += len(rows) * buffer.n_envs
        gaps = getattr(buffer, "gaps", None)
        if gaps is not None:
            self.n_steps -= int(np.count_nonzero(gaps[rows]))

    def check_observations(self, buffer: ReplayBuffer | RolloutBuffer) -> None:
        """Correct the statistics by a sample of the stored observations, if a check is due."""
        if self.scale is None or self.n_steps < self.next_check:
            return
        self.next_check = _CHECK_GROWTH * self.n_steps
        sources = [source for source in (buffer, getattr(buffer, "demonstrations", None)) if source and source.size()]
        if not sources:
            return
        n_stored = sum(source.size() * source.n_envs for source in sources)
        for key, span in self.scale.spans.items():
            n_rows = min(_SAMPLE_ROWS, max(_SAMPLE_ENTRIES // (span.stop - span.start), _FEWEST_SAMPLE_ROWS))
            sample = np.concatenate([_sample(source, key, n_rows / n_stored) for source in sources])
            self.scale.refit(key, sample, n_stored)


def _stored(buffer: ReplayBuffer | RolloutBuffer, key: str | None) -> np.ndarray:
    """Return a buffer's observations under a Dict's key, or all of them for None."""
    return buffer.observations if key is None else buffer.observations[key]


def _sample(buffer: ReplayBuffer | RolloutBuffer, key: str | None, share: float) -> np.ndarray:
    """Draw a share of a buffer's observations at random, since evenly spaced ones could keep time with the episodes."""
    n_stored = buffer.size() * buffer.n_envs
    size = min(math.ceil(share * n_stored), n_stored)
    slots = np.random.default_rng(0).choice(n_stored, size, replace=False)
    return _stored(buffer, key)[np.divmod(slots, buffer.n_envs)]


def _checksum(demonstrations: ReplayBuffer, scale: ObservationScale) -> int:
    """Return a checksum that tells these demonstrations from others. A saved model keeps it."""
    if demonstrations not in _checksums:
        columns = [_stored(demonstrations, key) for key in scale.spans]
        checksum = 0
        for column in (*columns, demonstrations.rewards, demonstrations.dones, demonstrations.timeouts):
            checksum = zlib.crc32(np.ascontiguousarray(column).data, checksum)
        _checksums[demonstrations] = checksum
    return _checksums[demonstrations]
