"""The replay buffer."""

import math
import warnings
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, NStepReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.actions import Actions, actions_for, branch_sizes
from sb3_ext.envs.observations import arrays_of, map_observations
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.observations import FrameStore, PlainStore, check_array, store_for
from sb3_ext.replay.priorities import Priorities
from sb3_ext.replay.uniform import integers
from sb3_ext.settings import MAX_ENVS, cleaned
from sb3_ext.utils.checks import checked, integer, number
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.system_memory import available_bytes
from sb3_ext.utils.type_aliases import Observations, Random
from sb3_ext.utils.user_code import is_overridden

COLUMNS = ("actions", "rewards", "dones", "timeouts")
# The arguments that a model has under the same names.
OPTIONS = ("n_steps", "gamma", "prioritized", "priority_alpha", "priority_eps", "use_masking")


@kernel
def _sum_returns(
    slots: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    newest: int,
    n: int,
    gamma: float,
    counts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Follow each slot for up to ``n`` steps. The last two arrays take the results, a row for each kind."""
    rows, n_envs = rewards.shape
    last_slots, lengths, returns, discounts = counts[0], counts[1], sums[0], sums[1]
    for i in range(len(slots)):
        row, env = divmod(slots[i], n_envs)
        total, discount, length = np.float64(rewards[row, env]), gamma, 1
        while length < n and row != newest and not dones[row, env] and not timeouts[row, env]:
            row = (row + 1) % rows
            total += discount * rewards[row, env]
            discount *= gamma
            length += 1
        last_slots[i], lengths[i], returns[i] = row * n_envs + env, length, total
        discounts[i] = 0.0 if dones[row, env] and not timeouts[row, env] else discount


# SB3's tuples, which still unpack into six values, with `weights` and `indices` as attributes.
class _Samples(ReplayBufferSamples):
    pass


class _DictSamples(DictReplayBufferSamples):
    pass


class ReplayBuffer(NStepReplayBuffer):
    """An SB3 replay buffer with priorities and n-step returns, for any observation space and number of environments.

    Models build it themselves, and their options also apply to a loaded one.
    Returns are summed when sampling, and stop at a termination, a time limit, the
    write position or a reset. ``timeouts`` marks the resets too. ``gaps`` marks the slots that stayed empty because a
    Gymnasium vector environment spent that step on a reset; it is ``None`` if there were none.

    Under ``VecNormalize``, each reward is scaled and clipped before the sum. There is no off-policy correction.

    Prioritized draws are stratified, from a sum tree. A new transition gets the largest priority so far. Weights are
    divided by the largest in their batch, and multiply every loss, the actor's and the cloning losses included.

    Observations with three or more axes are split into frames along their channels. One whose bytes equal a frame's of
    the same step or the step before is stored as a reference, so samples are always those of a plain buffer.
    ``observations`` is then read-only. Memory is taken as the buffer fills; it warns at once if it would not fit.

    :param buffer_size: How many transitions to keep, over all environments.
    :param observation_space: The observation space.
    :param action_space: The action space.
    :param device: Where ``sample`` puts its tensors.
    :param n_envs: The number of environments that each ``add`` covers.
    :param optimize_memory_usage: Store a vector observation once, not twice. Images always share their frames.
    :param handle_timeout_termination: Bootstrap past a time limit, since it is no termination.
    :param n_steps: How many rewards a return sums.
    :param gamma: The discount factor.
    :param prioritized: Sample in proportion to ``(priority + priority_eps) ** priority_alpha``.
    :param priority_alpha: How much priorities count; 0 is uniform.
    :param priority_eps: Added to each priority.
    :param use_masking: Also store which discrete actions are allowed.
    """

    action_space: Any
    # Once there is one, ``(rows, n_envs)``: the slots that hold no transition, and are never sampled.
    gaps: np.ndarray | None = None
    recency = 0.0  # A model keeps it at its own.

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_eps: float = 1e-6,
        use_masking: bool = False,
    ):
        # Past SB3's own constructors, which would allocate the observations at once.
        rows = max(cleaned("buffer_size", buffer_size) // checked("n_envs", n_envs, integer(1, MAX_ENVS)), 1)
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = cleaned("n_steps", n_steps), checked("gamma", gamma, number(0, 1))
        self.prioritized, self.use_masking = prioritized, use_masking
        self.priority_alpha = cleaned("priority_alpha", priority_alpha)
        self.priority_eps = cleaned("priority_eps", priority_eps)
        self.beta = 1.0
        self.demonstrations: ReplayBuffer | None = None
        self._allocate(rows)
        # Memory is taken as the buffer fills, so a run would otherwise be killed hours in.
        stores: list[Any] = arrays_of(self._stores)
        needed = self.actions.nbytes + 3 * self.rewards.nbytes + sum(store.bytes_when_full() for store in stores)
        if needed > (available := available_bytes()):
            warnings.warn(
                f"This replay buffer needs {needed / 1e9:.1f} GB of memory or more when it is full, and "
                f"{available / 1e9:.1f} GB is available. Lower `buffer_size`.",
                stacklevel=2,
            )

    def _allocate(self, rows: int) -> None:
        self.buffer_size, self.pos, self.full, self.gaps = rows, 0, False, None
        size = (rows, self.n_envs)
        self._stores = map_observations(
            lambda shape, space: store_for(*size, shape, space.dtype, self.optimize_memory_usage),
            self.obs_shape,
            self.observation_space,
        )
        self.actions = np.zeros((*size, self.action_dim), self._maybe_cast_dtype(self.action_space.dtype))
        self.rewards, self.dones, self.timeouts = (np.zeros(size, np.float32) for _ in range(3))
        self._masks = np.zeros((*size, 2, sum(branch_sizes(self.action_space))), bool) if self.use_masking else None
        self._priorities = None
        if self.prioritized:
            self._priorities = Priorities(rows * self.n_envs, self.priority_alpha, self.priority_eps)

    @cached_property
    def _action_units(self) -> Actions:
        with np.errstate(invalid="ignore"):  # A buffer of its own takes a Box without bounds.
            return actions_for(self.action_space)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """``(rows, n_envs, ...)``, as in SB3. Read-only where frames are shared."""
        return map_observations(lambda store: store.view(False), self._stores)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return map_observations(lambda store: store.view(True), self._stores)

    def reset(self) -> None:
        """Forget every transition but the demonstrations."""
        self._allocate(self.buffer_size)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every environment. With ``use_masking``, each info holds ``"transition_masks"``.

        That is the pair of masks before and after the step; the second is all false where it is unknown.
        """
        row = self.pos
        if self.handle_timeout_termination and isinstance(infos, dict):
            raise ValueError(
                "`infos` must be SB3's list with a dict for each environment, which tells of time limits. For "
                "Gymnasium's one dict, pass terminations as `done`, and build with `handle_timeout_termination=False`."
            )
        if self._masks is not None:
            self._masks[row] = [info["transition_masks"] for info in infos]
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        self.timeouts[row] = 0
        if self.gaps is not None:
            self.gaps[row] = False
        for env in compress(range(len(infos)), infos) if self.handle_timeout_termination else ():
            if infos[env].get("TimeLimit.truncated"):
                self.timeouts[row, env] = 1
        if isinstance(self._stores, dict):
            for key, store in self._stores.items():
                store.put(row, np.asarray(obs[key]), np.asarray(next_obs[key]))
        else:
            self._stores.put(row, np.asarray(obs), np.asarray(next_obs))
        if self._priorities is not None:
            self._priorities.add(row * self.n_envs, self.n_envs)
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _mark_gaps(self, gaps: np.ndarray) -> None:
        """Empty these environments' slots of the latest row. Each follows an episode's end, so no return reaches it."""
        if self.gaps is None:
            self.gaps = np.zeros(self.rewards.shape, bool)
        row = (self.pos - 1) % self.buffer_size
        self.gaps[row] = gaps
        if self._priorities is not None:
            self._priorities.empty(row * self.n_envs + gaps.nonzero()[0])

    def sample(self, batch_size: int, env: VecNormalize | None = None, beta: float | None = None) -> Any:
        """SB3's samples, with the attributes ``weights`` ``(B, 1)`` and ``indices`` ``(B,)`` as well.

        :param batch_size: How many transitions to draw.
        :param env: Normalises observations and rewards.
        :param beta: The exponent of the importance weights; by default ``self.beta``, which a model keeps current.
        """
        if is_overridden(self, "_get_samples"):
            if self.prioritized:
                raise ValueError("A buffer with its own `_get_samples` cannot honour `prioritized`")
            return BaseBuffer.sample(self, batch_size, env)
        return self._as_samples(*self._draw(batch_size, self.beta if beta is None else beta, np.random), env)

    def update_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of sampled transitions.

        :param indices: The ``indices`` of a sample.
        :param priorities: One finite value of at least 0 for each.
        """
        if self._priorities is None:
            raise ValueError("This buffer has no priorities: build it with `prioritized=True`")
        indices, priorities = np.asarray(indices, np.int64).ravel(), np.asarray(priorities, np.float64).ravel()
        if indices.shape != priorities.shape:
            raise ValueError(f"{len(indices)} `indices` do not match {len(priorities)} `priorities`")
        if self.demonstrations is not None:
            demonstrated = indices < 0
            self.demonstrations.update_priorities(~indices[demonstrated], priorities[demonstrated])
            indices, priorities = indices[~demonstrated], priorities[~demonstrated]
        self._priorities.update(self.size() * self.n_envs, indices, priorities)

    def _prioritize(self, prioritized: bool, alpha: float, eps: float) -> None:
        """Change how what is stored is drawn. Transitions that had no priority start level."""
        before, self._priorities = self._priorities, None
        self.prioritized, self.priority_alpha, self.priority_eps = prioritized, alpha, eps
        if prioritized:
            self._priorities, filled = Priorities(self.buffer_size * self.n_envs, alpha, eps), self.size() * self.n_envs
            if before is None:
                self._priorities.add(0, filled)
            else:
                self._priorities.restore(before.leaves[:filled], before.largest, before.alpha)
            self._priorities.empty(() if self.gaps is None else np.flatnonzero(self.gaps))
        if self.demonstrations is not None:
            self.demonstrations._prioritize(prioritized, alpha, eps)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        rows = np.arange(self.buffer_size)[batch_inds]
        slots = rows * self.n_envs + np.random.randint(self.n_envs, size=len(rows))
        return self._as_samples(slots, np.ones(len(slots), np.float32), env)

    def _as_samples(self, slots: np.ndarray, weights: np.ndarray, env: VecNormalize | None) -> Any:
        batch = self._gather(slots, weights, env)
        last_slots, lengths, _, _ = self._follow(slots)
        samples: Any = (_DictSamples if isinstance(self._stores, dict) else _Samples)(
            observations=map_observations(self.to_torch, batch.observations),
            actions=self.to_torch(self.actions.reshape(-1, self.action_dim)[slots]),
            next_observations=map_observations(self.to_torch, batch.next_observations),
            dones=self.to_torch((self.dones.take(last_slots) * (1 - self.timeouts.take(last_slots)))[:, None]),
            rewards=self.to_torch(batch.rewards[:, None]),
            discounts=self.to_torch((self.gamma**lengths).astype(np.float32)[:, None]),
        )
        samples.weights, samples.indices = self.to_torch(batch.weights[:, None]), slots
        return samples

    def _sample_batch(self, batch_size: int, env: VecNormalize | None, rng: Random, beta: float = 1.0) -> Batch:
        """What ``sample`` draws, as the NumPy arrays that a learner takes."""
        return self._gather(*self._draw(batch_size, beta, rng), env)

    def _distinct(self, share: float, rng: np.random.Generator) -> Batch:
        """About this share of the transitions, each once at most, and whatever their priorities."""
        filled = self.size() * self.n_envs
        slots = rng.choice(filled, min(math.ceil(share * filled), filled), replace=False)
        slots = slots if self.gaps is None else slots[~self.gaps.take(slots)]
        return self._gather(slots, np.ones(len(slots), np.float32), None)

    def _draw(self, count: int, beta: float, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        filled = self.size() * self.n_envs
        if not filled:
            raise ValueError("The replay buffer is empty: there is nothing to sample")
        if self._priorities is not None:
            return self._priorities.draw(count, beta, rng)
        slots = self._any_slots(count, filled, rng)
        while self.gaps is not None and len(again := self.gaps.take(slots).nonzero()[0]):
            slots[again] = self._any_slots(len(again), filled, rng)
        weights = np.empty(count, np.float32)
        weights.fill(1)
        return slots, weights

    def _any_slots(self, count: int, filled: int, rng: Random) -> np.ndarray:
        if not self.recency:
            return integers(rng, filled, count)
        places = (filled * rng.random(count) ** (1 / (1 + self.recency))).astype(np.int64)  # From the oldest.
        return (np.minimum(places, filled - 1) + self.pos * self.n_envs) % filled

    def _follow(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each slot: the last one of its return, the count of steps, the return and the discount."""
        newest, counts, sums = (
            (self.pos - 1) % self.buffer_size,
            np.empty((2, len(slots)), np.int64),
            np.empty((2, len(slots)), np.float32),
        )
        _sum_returns(
            slots, self.rewards, self.dones, self.timeouts, newest, self.n_steps, float(self.gamma), counts, sums
        )
        return counts[0], counts[1], sums[0], sums[1]

    def _observations_at(self, slots: np.ndarray, is_next: bool = False) -> Observations:
        if isinstance(self._stores, dict):
            return {key: store.get(slots, is_next) for key, store in self._stores.items()}
        return self._stores.get(slots, is_next)

    def _gather(self, slots: np.ndarray, weights: np.ndarray, env: VecNormalize | None) -> Batch:
        last_slots, lengths, returns, discounts = self._follow(slots)
        raw, next_raw = self._observations_at(slots), self._observations_at(last_slots, is_next=True)
        actions = self._action_units.for_networks(self.actions.reshape(-1, self.action_dim).take(slots, axis=0))
        batch = Batch(raw, actions, returns, next_raw, discounts, weights)
        batch.indices, batch.raw_observations, batch.raw_next_observations = slots, raw, next_raw
        if env is not None:
            batch.observations, batch.next_observations = env.normalize_obs(raw), env.normalize_obs(next_raw)
            # Each reward is scaled and clipped by itself, before the sum.
            steps = np.arange(lengths.max())
            rewards = env.normalize_reward(self.rewards.take(slots[:, None] + steps * self.n_envs, mode="wrap"))
            batch.rewards = (rewards * self.gamma**steps * (steps < lengths[:, None])).sum(axis=1, dtype=np.float32)
        if self._masks is not None:
            masks = self._masks.reshape(-1, *self._masks.shape[2:])
            batch.masks, batch.next_masks = masks[slots, 0], masks[last_slots, 1]
            # With no mask for the next state there is no true target, unless the episode ended there.
            unknown = ~batch.next_masks.any(axis=1)
            batch.weights = weights * ~(unknown & (discounts > 0))
            batch.next_masks[unknown] = True
        return batch

    def get_state(self) -> dict[str, Any]:
        """The filled rows and their priorities, as plain values and views, which later steps may overwrite."""
        filled = self.size()
        state = {name: getattr(self, name)[:filled] for name in COLUMNS}
        state.update(pos=self.pos, observations=map_observations(lambda store: store.get_state(filled), self._stores))
        if self._masks is not None:
            state["masks"] = self._masks[:filled]
        if self.gaps is not None:
            state["gaps"] = self.gaps[:filled]
        if self._priorities is not None:
            leaves = self._priorities.leaves[: filled * self.n_envs].reshape(filled, self.n_envs)
            state["priorities"] = {"leaves": leaves, "largest": self._priorities.largest, "alpha": self.priority_alpha}
        if self.demonstrations is not None:
            state["demonstrations"] = self.demonstrations.get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Replace the contents with those from ``get_state``. The buffer grows if they would not fit."""
        filled, pos = len(state["rewards"]), int(state["pos"])
        if not 0 <= pos <= filled:
            raise ValueError("its write position lies outside its rows")
        self._allocate(max(self.buffer_size, filled))
        self.full = filled == self.buffer_size
        self.pos = pos % filled if self.full else filled
        # With room to spare, the oldest row goes first.
        order = np.arange(filled) if self.full else np.roll(np.arange(filled), -pos)

        def rows_like(array: np.ndarray, saved: np.ndarray, name: str) -> np.ndarray:
            return check_array(saved, (filled, *array.shape[1:]), array.dtype, name)[order]

        def restored(store: PlainStore | FrameStore, saved: dict[str, np.ndarray]) -> PlainStore | FrameStore:
            if not filled:
                return store
            as_saved = (FrameStore if "pool" in saved else PlainStore)(
                store.rows, store.n_envs, store.shape, store.dtype
            )
            if type(store) is PlainStore or "pool" in saved:
                as_saved.set_state(saved, order)
                return as_saved
            shape = (filled, store.n_envs, *store.shape)
            current, after = (check_array(saved[name], shape, store.dtype, name) for name in ("current", "following"))
            for row, saved_row in enumerate(order):  # SB3's images, which share their frames from now on.
                store.put(row, current[saved_row], after[saved_row])
            return store

        for name in COLUMNS:
            getattr(self, name)[:filled] = rows_like(getattr(self, name), state[name], name)
        if "gaps" in state:
            self.gaps = np.zeros(self.rewards.shape, bool)
            self.gaps[:filled] = rows_like(self.gaps, state["gaps"], "gaps")
            if self.gaps.all(axis=1).any():
                raise ValueError("it has a row without any transition")
        self._stores = map_observations(restored, self._stores, state["observations"])
        if self._masks is not None:
            if "masks" not in state:
                raise ValueError("it holds no action masks, which `use_masking=True` needs")
            self._masks[:filled] = rows_like(self._masks, state["masks"], "masks")
        if self._priorities is not None:
            saved = state.get("priorities", {"leaves": np.ones((filled, self.n_envs)), "largest": 1.0, "alpha": 1.0})
            leaves = check_array(saved["leaves"], (filled, self.n_envs), np.float64, "priorities")[order].ravel()
            self._priorities.restore(leaves, float(saved["largest"]), float(saved["alpha"]))
            self._priorities.empty(() if self.gaps is None else np.flatnonzero(self.gaps))
        self.demonstrations = None
        if "demonstrations" in state:
            self.demonstrations = self._empty_demonstrations(len(state["demonstrations"]["rewards"]))
            self.demonstrations.set_state(state["demonstrations"])

    def _empty_demonstrations(self, size: int) -> "ReplayBuffer":
        """A one-environment buffer that samples as this one does."""
        options = {name: getattr(self, name) for name in OPTIONS}
        return ReplayBuffer(size, self.observation_space, self.action_space, self.device, **options)
