"""``auto_scale`` in training: it feeds the policy's statistics, and converts rewards, values and logs."""

import math
import warnings
import zlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.auto_scale import rescaling
from sb3_ext.policies.heads import CategoricalHead, Head
from sb3_ext.policies.scale import HALF_RANGE, V_MAX, Scale, add_rewards
from sb3_ext.replay.any_buffer import has_built_in_sampling, oldest_first
from sb3_ext.replay.batch import Batch, Transition
from sb3_ext.rules.base import Trained
from sb3_ext.settings import Settings
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

_ROWS_AT_ONCE = 4096
# The observations' statistics are checked against a sample whenever the steps have grown by this factor.
_CHECK_GROWTH, _SAMPLE_ROWS, _SAMPLE_ENTRIES = 1.25, 4096, 2**22
# Values from a range this many times as wide, or from fewer updates than this, are too coarse to be worth keeping.
_COARSER, _FEWEST_UPDATES = 2.0, 50
# Where the network is not rewritten, an update moves the range by the learning rate times its size, at most by this.
_FASTEST_SLIDE = 0.003
_REFIT_BATCH = 512
# The range is about twenty of C51's atoms either side of its centre.
_SQUEEZED = 20
_FEWEST_REWARDS = 20
# An update widens the range by this much of the share of its targets that was clipped, beyond the usual one.
_WIDENING, _USUALLY_CLIPPED = 0.01, 0.05
# Each update may ask for one. New demonstrations always come in a new buffer, so each buffer is read only once.
_checksums: WeakKeyDictionary[ReplayBuffer, int] = WeakKeyDictionary()


@kernel
def _take_rewards(
    rewards: np.ndarray, ends: np.ndarray, gamma: float, sums: np.ndarray, returns: np.ndarray, sizes: np.ndarray
) -> bool:
    """Returns whether the largest reward so far dwarfs the returns of all others. ``sizes`` carries what that needs."""
    add_rewards(rewards, ends, gamma, sums, returns)
    largest, others, nonzero, steps, discounting = sizes
    for step in range(len(rewards)):
        for env in range(rewards.shape[1]):
            size = abs(np.float64(rewards[step, env]))
            if np.isnan(size):
                continue
            largest, others, nonzero = max(largest, size), others + min(largest, size), nonzero + (size > 0)
            steps, discounting = steps + 1, discounting + (1.0 if ends[step, env] else 1 - gamma)
    sizes[0], sizes[1], sizes[2], sizes[3], sizes[4] = largest, others, nonzero, steps, discounting
    horizon = steps / max(discounting, 1.0)
    return nonzero >= _FEWEST_REWARDS and largest > _SQUEEZED * horizon * others / (nonzero - 1)


@kernel
def _rescale(rewards: np.ndarray, discounts: np.ndarray, returns: np.ndarray) -> None:
    for b in range(len(rewards)):
        rewards[b] = (rewards[b] - (1 - np.float64(discounts[b])) * returns[0]) / returns[1]


def _checksum(demonstrations: ReplayBuffer, scale: Scale) -> int:
    """Return a checksum of all that the statistics take from these demonstrations. A saved model keeps it."""
    if demonstrations not in _checksums:
        observations = demonstrations.observations
        columns = [observations if key is None else observations[key] for key in scale.spans]
        checksum = 0
        for column in (*columns, demonstrations.rewards, demonstrations.dones, demonstrations.timeouts):
            checksum = zlib.crc32(np.ascontiguousarray(column).data, checksum)
        _checksums[demonstrations] = checksum
    return _checksums[demonstrations]


def _some_observations(buffer: ReplayBuffer, key: str | None, share: float) -> np.ndarray:
    """Drawn by a generator of its own, since even steps could keep time with the episodes."""
    stored = buffer.size() * buffer.n_envs
    slots = np.random.default_rng(0).choice(stored, min(math.ceil(share * stored), stored), replace=False)
    return (buffer.observations if key is None else buffer.observations[key])[np.divmod(slots, buffer.n_envs)]


def _towards(value: float, goal: float, step: float) -> float:
    return min(max(goal, value - step), value + step)


class Scaling(Stateful):
    """Without a ``scale``, it leaves everything as it is."""

    state_names = ("sums", "sizes", "demonstrations_seen", "has_warned", "next_check", "coarse_until")

    def __init__(self, settings: Settings):
        self.settings = settings
        self.scale: Scale | None = None
        self.sums, self.sizes = np.zeros((0, 2)), np.zeros(5)
        self.demonstrations_seen, self.has_warned, self.next_check = 0, False, 0.0
        self.coarse_until = 0  # The update until which values are not worth keeping. Given weights always are.

    def get_state(self) -> State:
        return {} if self.scale is None else super().get_state()

    def set_state(self, state: State) -> None:
        super().set_state(state)
        # Kernels trust these shapes.
        self.sums, self.sizes = np.array(self.sums, float).reshape(-1, 2), np.array(self.sizes, float).reshape(5)

    def add_step(self, transition: Transition, first_env: int = 0, gaps: np.ndarray | None = None) -> None:
        if self.scale is None:
            return
        observations, _, _, rewards, dones, infos = transition
        if (missing := first_env + len(dones) - len(self.sums)) > 0:
            self.sums = np.pad(self.sums, ((0, missing), (0, 0)))
        ends = np.array(dones, bool, ndmin=2)
        for index in ends.nonzero()[1].tolist():
            ends[0, index] = not infos[index].get("TimeLimit.truncated")
        self.scale.add_observations(observations)
        rewards = np.array(rewards if gaps is None else np.where(gaps, np.nan, rewards), np.float32, ndmin=2)
        self._add_rewards(self.scale, rewards, ends, self.sums[first_env:] if first_env else self.sums)

    def catch_up(self, buffer: ReplayBuffer) -> None:
        """Count what came by another way than collection: demonstrations, or a buffer that a new model was given."""
        if self.scale is None:
            return
        if not has_built_in_sampling(buffer):
            self.scale.expect_any_reward()
        if not self.sizes[3] and buffer.size():
            self._add_buffer(self.scale, buffer)
        demonstrations = getattr(buffer, "demonstrations", None)
        if demonstrations is None:
            return
        checksum = _checksum(demonstrations, self.scale)
        if checksum != self.demonstrations_seen:
            self.demonstrations_seen = checksum
            self._add_buffer(self.scale, demonstrations)

    def _add_buffer(self, scale: Scale, buffer: ReplayBuffer) -> None:
        rows, observations = oldest_first(buffer)[0], buffer.observations
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            for env in range(buffer.n_envs):
                some = rows[start : start + _ROWS_AT_ONCE], env
                measured: Any = {key: (observations if key is None else observations[key])[some] for key in scale.spans}
                scale.add_observations(measured.get(None, measured))
        ends = buffer.dones[rows] > buffer.timeouts[rows]
        gaps = getattr(buffer, "gaps", None)
        rewards = (
            buffer.rewards[rows] if gaps is None else np.where(gaps[rows], np.float32("nan"), buffer.rewards[rows])
        )
        self._add_rewards(scale, rewards, ends, np.zeros((buffer.n_envs, 2)))

    def _add_rewards(self, scale: Scale, rewards: np.ndarray, ends: np.ndarray, sums: np.ndarray) -> None:
        if (
            _take_rewards(rewards, ends, self.settings.discount, sums, scale.array("returns"), self.sizes)
            and not self.has_warned
        ):
            self.has_warned = True
            warnings.warn(
                f"A reward of size {self.sizes[0]:.3g} is huge beside the others, which average "
                f"{self.sizes[1] / (self.sizes[2] - 1):.3g}. `auto_scale` makes room for it, so the model can hardly "
                "tell the other returns apart. Unless that reward is what matters, clip it with a wrapper.",
                stacklevel=2,
            )

    def check_observations(self, buffer: ReplayBuffer) -> None:
        """Now and then, before updates."""
        if self.scale is None or self.sizes[3] < self.next_check:
            return
        self.next_check = _CHECK_GROWTH * float(self.sizes[3])
        sources = [each for each in (buffer, getattr(buffer, "demonstrations", None)) if each and each.size()]
        stored = sum(each.size() * each.n_envs for each in sources)
        for key, span in self.scale.spans.items() if stored else ():
            share = min(_SAMPLE_ROWS, max(_SAMPLE_ENTRIES // (span.stop - span.start), 100)) / stored
            self.scale.refit(key, np.concatenate([_some_observations(each, key, share) for each in sources]), stored)

    def follow_returns(
        self, values: Trained, head: Head | None, sample: Callable[[int], Batch], n_done: int, n_coming: int
    ) -> None:
        """Before ``n_coming`` updates, bring the centre and the unit to the returns seen. What was learnt stays."""
        if (scale := self.scale) is None:
            return
        (centre, unit), (new_centre, new_unit) = scale.centre_and_unit(), scale.fitting()
        if centre == new_centre and unit == new_unit:
            return
        if centre == 0 and unit == 1:  # The first range. Any values so far are 0, in whatever unit.
            self.coarse_until, unit = _FEWEST_UPDATES, new_unit
        if n_done < self.coarse_until or unit > _COARSER * new_unit:
            return scale.use(new_centre, new_unit)
        networks, ratio, shift = dict.fromkeys(values[:2]), unit / new_unit, (centre - new_centre) / new_unit
        is_known = all(rescaling.is_known(network, head) for network in networks)
        if is_known and not isinstance(head, CategoricalHead):
            for network in networks:
                rescaling.rewrite(network, ratio, shift)
        elif is_known and isinstance(head, CategoricalHead) and abs(shift) + HALF_RANGE > V_MAX * ratio:
            batch = sample(_REFIT_BATCH)  # The returns have left the support.
            for network in networks:
                network.set_training_mode(False)
                rescaling.refit(network, head, ratio, shift, batch)
        else:
            step = min(float(values.optimizer.param_groups[0]["lr"]), _FASTEST_SLIDE) * n_coming * unit
            new_centre = _towards(centre, new_centre, step * HALF_RANGE)
            new_unit = _towards(unit, new_unit, step)
        scale.use(new_centre, new_unit)

    def widen_if_clipped(self, means: dict[str, float], n_updates: int) -> None:
        """A categorical head's values outgrow the returns seen when its policy is far better than the behaviour."""
        if self.scale is not None and (excess := means["clipped_mass"] - _USUALLY_CLIPPED) > 0:
            self.scale.widen(_WIDENING * excess * min(n_updates, 100))

    def rescale(self, batch: Batch) -> None:
        """Taking ``(1 - discount) * centre`` from each reward takes exactly ``centre`` from each value."""
        if self.scale is not None:
            _rescale(batch.rewards, batch.discounts, self.scale.array("returns"))

    def in_env_units(self, values: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return values
        centre, unit = self.scale.centre_and_unit()
        return centre + unit * values

    def logs_in_env_units(self, logged: dict[str, float]) -> dict[str, float]:
        """The losses stay as the optimiser sees them."""
        if self.scale is not None:
            centre, unit = self.scale.centre_and_unit()
            logged.update(mean_q=centre + unit * logged["mean_q"], td_error=unit * logged["td_error"])
            if "actor_loss" in logged:
                logged["actor_loss"] = unit * logged["actor_loss"] - centre
            logged["value_unit"] = unit
        return logged
