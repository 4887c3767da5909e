"""The built-in replay buffer.

As in SB3, its arrays are rings of shape ``(rows, n_envs, ...)``. A *row* is one step of all environments, and ``pos``
is the row that is written next. A *slot* is one transition, and has the number ``row * n_envs + env``.

Sampling has two stages: ``_draw_slots`` chooses slots, and ``_gather`` builds a ``Batch`` of NumPy arrays from them.
A trainer takes that batch as it is. SB3's ``sample`` converts it to tensors.
"""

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
from sb3_ext.replay.observations import check_array, restored_store, store_for
from sb3_ext.replay.priorities import Priorities
from sb3_ext.replay.returns import DISCOUNTS, LAST_SLOTS, LENGTHS, RETURNS, sum_returns
from sb3_ext.replay.uniform import integers
from sb3_ext.settings import MAX_ENVS, cleaned
from sb3_ext.utils.checks import checked, integer, number
from sb3_ext.utils.system_memory import available_bytes
from sb3_ext.utils.type_aliases import Infos, Observations, Random, State
from sb3_ext.utils.user_code import is_overridden

# The arrays, besides the observations, that every SB3 replay buffer has.
COLUMNS = ("actions", "rewards", "dones", "timeouts")
# The buffer's arguments that a model passes on from its own settings of the same names.
OPTIONS = ("n_steps", "gamma", "prioritized", "priority_alpha", "priority_eps", "use_masking")
# The places of a transition's two action masks.
_MASK_BEFORE = 0
_MASK_AFTER = 1


class _Samples(ReplayBufferSamples):
    """SB3's named tuple, which still unpacks into six values. As a subclass, it can take further attributes."""


class _DictSamples(DictReplayBufferSamples):
    """The same as ``_Samples``, for ``Dict`` observations."""


class ReplayBuffer(NStepReplayBuffer):
    """An SB3 replay buffer with priorities and n-step returns, for any observation space and number of environments.

    A model builds this buffer itself, and the model's options also apply to a buffer that it loads.

    Returns are summed when sampling, with no off-policy correction. They stop at a termination, a time limit, a reset
    (which ``timeouts`` marks too) or the newest step. Under ``VecNormalize``, each reward is scaled and clipped before
    the sum. ``gaps`` marks the slots that are empty because a Gymnasium vector environment spent that step on an
    autoreset; it is ``None`` if there were none.

    Prioritized draws are stratified, from a sum tree. A new transition gets the largest priority so far. Weights are
    divided by the largest in their batch, and multiply every loss, the actor's and the cloning losses included.

    Observations with three or more axes are split into frames along their channels. A frame whose bytes equal those of
    a frame of the same step or the step before is stored as a reference, so samples are always those of a plain buffer.
    ``observations`` is then read-only. RAM is taken as the buffer fills, with a warning at once if it would not fit.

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
    # `(rows, n_envs)`: the slots of autoreset steps, which are never sampled. None until there is such a step.
    gaps: np.ndarray | None = None
    # How strongly samples favour new transitions. A model sets this to its own `recency`.
    recency = 0.0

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
        n_transitions = cleaned("buffer_size", buffer_size)
        rows = max(n_transitions // checked("n_envs", n_envs, integer(1, MAX_ENVS)), 1)
        # Skip the constructors of SB3's replay buffers, which would allocate the observations at once.
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = cleaned("n_steps", n_steps)
        self.gamma = checked("gamma", gamma, number(0, 1))
        self.prioritized = prioritized
        self.use_masking = use_masking
        self.priority_alpha = cleaned("priority_alpha", priority_alpha)
        self.priority_eps = cleaned("priority_eps", priority_eps)
        self.beta = 1.0  # The exponent of the importance weights.
        self.demonstrations: ReplayBuffer | None = None  # A buffer of their own, so that they are never overwritten.
        self._allocate(rows)
        self._warn_if_too_large()

    def _allocate(self, rows: int) -> None:
        """Make empty arrays with this many rows."""
        self.buffer_size = rows  # As in SB3, this attribute counts rows and not transitions.
        self.pos = 0
        self.full = False
        self.gaps = None
        n_envs = self.n_envs
        self._stores = map_observations(
            lambda shape, space: store_for(rows, n_envs, shape, space.dtype, self.optimize_memory_usage),
            self.obs_shape,
            self.observation_space,
        )
        self.actions = np.zeros((rows, n_envs, self.action_dim), self._maybe_cast_dtype(self.action_space.dtype))
        self.rewards = np.zeros((rows, n_envs), np.float32)
        self.dones = np.zeros((rows, n_envs), np.float32)
        self.timeouts = np.zeros((rows, n_envs), np.float32)
        self._masks: np.ndarray | None = None
        if self.use_masking:
            self._masks = np.zeros((rows, n_envs, 2, sum(branch_sizes(self.action_space))), bool)
        self._priorities: Priorities | None = None
        if self.prioritized:
            self._priorities = Priorities(rows * n_envs, self.priority_alpha, self.priority_eps)

    def _warn_if_too_large(self) -> None:
        """Warn now if the full buffer would not fit in RAM, since the run would otherwise be killed hours in."""
        stores: list[Any] = arrays_of(self._stores)
        needed = sum(store.bytes_when_full() for store in stores) + sum(getattr(self, name).nbytes for name in COLUMNS)
        available = available_bytes()
        if needed > available:
            warnings.warn(
                f"This replay buffer needs {needed / 1e9:.1f} GB of memory or more when it is full, and "
                f"{available / 1e9:.1f} GB is available. Lower `buffer_size`.",
                stacklevel=3,
            )

    @cached_property
    def _action_units(self) -> Actions:
        """The converter from stored actions to those that a network takes."""
        with np.errstate(invalid="ignore"):  # Unlike a model, a buffer alone accepts a Box without bounds.
            return actions_for(self.action_space)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """All observations, ``(rows, n_envs, ...)`` as in SB3. Read-only where frames are shared."""
        return map_observations(lambda store: store.view(is_next=False), self._stores)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        """All next observations, in the form of ``observations``."""
        return map_observations(lambda store: store.view(is_next=True), self._stores)

    # ---- Storing

    def reset(self) -> None:
        """Forget every transition but the demonstrations."""
        self._allocate(self.buffer_size)

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: Infos
    ) -> None:
        """Store one step of every environment, as SB3's buffers do.

        With ``use_masking``, each info must hold ``"transition_masks"``: the pair of masks before and after the step.
        The second is all false where it is unknown.
        """
        if self.handle_timeout_termination and isinstance(infos, dict):
            raise ValueError(
                "`infos` must be SB3's list with a dict for each environment, which tells of time limits. For "
                "Gymnasium's one dict, pass terminations as `done`, and build with `handle_timeout_termination=False`."
            )
        row = self.pos
        if self._masks is not None:
            self._masks[row] = [info["transition_masks"] for info in infos]
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        self.timeouts[row] = 0
        if self.gaps is not None:
            self.gaps[row] = False
        if self.handle_timeout_termination:
            for env in compress(range(len(infos)), infos):  # Skips empty infos quickly, and most are empty.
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
        if self.pos == 0:
            self.full = True

    def _mark_autoreset_steps(self, is_autoreset: np.ndarray) -> None:
        """Exclude from sampling the newest row's slots of the environments ``(n_envs,)`` that only reset in that step.

        An autoreset step follows the end of an episode, so no n-step return runs into it.
        """
        if self.gaps is None:
            self.gaps = np.zeros(self.rewards.shape, bool)
        row = (self.pos - 1) % self.buffer_size
        self.gaps[row] = is_autoreset
        if self._priorities is not None:
            self._priorities.exclude(row * self.n_envs + is_autoreset.nonzero()[0])

    # ---- Priorities

    def update_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of sampled transitions.

        :param indices: The ``indices`` of a sample.
        :param priorities: One finite value of at least 0 for each index.
        """
        if self._priorities is None:
            raise ValueError("This buffer has no priorities: build it with `prioritized=True`")
        indices = np.asarray(indices, np.int64).ravel()
        priorities = np.asarray(priorities, np.float64).ravel()
        if indices.shape != priorities.shape:
            raise ValueError(f"{len(indices)} `indices` do not match {len(priorities)} `priorities`: give one for each")
        if self.demonstrations is not None:
            is_demonstration = indices < 0  # Slot i of the demonstrations has the index ~i.
            self.demonstrations.update_priorities(~indices[is_demonstration], priorities[is_demonstration])
            indices = indices[~is_demonstration]
            priorities = priorities[~is_demonstration]
        self._priorities.update(self.size() * self.n_envs, indices, priorities)

    def _set_prioritization(self, prioritized: bool, alpha: float, eps: float) -> None:
        """Change how the stored transitions are drawn. If they had no priorities, they all start with the same."""
        previous = self._priorities
        self._priorities = None
        self.prioritized = prioritized
        self.priority_alpha = alpha
        self.priority_eps = eps
        if prioritized:
            self._priorities = Priorities(self.buffer_size * self.n_envs, alpha, eps)
            n_filled = self.size() * self.n_envs
            if previous is None:
                self._priorities.add(0, n_filled)
            else:
                self._priorities.restore(previous.leaves[:n_filled], previous.largest, previous.alpha)
            if self.gaps is not None:
                self._priorities.exclude(np.flatnonzero(self.gaps))
        if self.demonstrations is not None:
            self.demonstrations._set_prioritization(prioritized, alpha, eps)

    # ---- Sampling as SB3 does, to tensors

    def sample(self, batch_size: int, env: VecNormalize | None = None, beta: float | None = None) -> Any:
        """Draw SB3's samples, which here also have the attributes ``weights`` ``(B, 1)`` and ``indices`` ``(B,)``.

        :param batch_size: How many transitions to draw.
        :param env: Normalises observations and rewards.
        :param beta: The exponent of the importance weights; by default ``self.beta``, which a model keeps current.
        """
        if is_overridden(self, "_get_samples"):
            if self.prioritized:
                raise ValueError(
                    "A buffer with its own `_get_samples` cannot honour `prioritized`, since that method is given only "
                    "rows to sample from. Drop the option, or override `sample` instead."
                )
            return BaseBuffer.sample(self, batch_size, env)
        slots, weights = self._draw_slots(batch_size, self.beta if beta is None else beta, np.random)
        return self._as_samples(slots, weights, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """SB3's hook: return samples from the rows ``batch_inds``, each of a random environment."""
        rows = np.arange(self.buffer_size)[batch_inds]  # This checks the bounds, which the kernels do not.
        slots = rows * self.n_envs + np.random.randint(self.n_envs, size=len(rows))
        return self._as_samples(slots, np.ones(len(slots), np.float32), env)

    def _as_samples(self, slots: np.ndarray, weights: np.ndarray, env: VecNormalize | None) -> Any:
        """Return the transitions in ``slots`` as SB3's named tuple of tensors."""
        batch = self._gather(slots, weights, env)
        # Unlike a `Batch`, SB3's samples have actions as they are stored, and terminations apart from the discounts.
        last_slots, lengths, _, _ = self._n_step_returns(slots)
        is_terminal = self.dones.take(last_slots) * (1 - self.timeouts.take(last_slots))
        discounts = (self.gamma**lengths).astype(np.float32)
        samples_class = _DictSamples if isinstance(self._stores, dict) else _Samples
        samples: Any = samples_class(
            observations=map_observations(self.to_torch, batch.observations),
            actions=self.to_torch(self.actions.reshape(-1, self.action_dim)[slots]),
            next_observations=map_observations(self.to_torch, batch.next_observations),
            dones=self.to_torch(is_terminal[:, None]),
            rewards=self.to_torch(batch.rewards[:, None]),
            discounts=self.to_torch(discounts[:, None]),
        )
        samples.weights = self.to_torch(batch.weights[:, None])
        samples.indices = slots
        return samples

    # ---- Sampling for a trainer, to NumPy arrays

    def _sample_batch(self, batch_size: int, env: VecNormalize | None, rng: Random, beta: float = 1.0) -> Batch:
        """Draw what ``sample`` draws, as a ``Batch``."""
        slots, weights = self._draw_slots(batch_size, beta, rng)
        return self._gather(slots, weights, env)

    def _sample_without_replacement(self, share: float, rng: np.random.Generator) -> Batch:
        """Draw about this share of all transitions: without replacement, priorities or normalisation."""
        n_filled = self.size() * self.n_envs
        slots = rng.choice(n_filled, min(math.ceil(share * n_filled), n_filled), replace=False)
        if self.gaps is not None:
            slots = slots[~self.gaps.take(slots)]
        return self._gather(slots, np.ones(len(slots), np.float32), None)

    def _draw_slots(self, count: int, beta: float, rng: Random) -> tuple[np.ndarray, np.ndarray]:
        """Choose ``count`` transitions. Return their slots and their importance weights, each ``(count,)``."""
        n_filled = self.size() * self.n_envs
        if not n_filled:
            raise ValueError("The replay buffer is empty. Collect or add transitions before sampling from it.")
        if self._priorities is not None:
            slots, weights = self._priorities.draw(count, beta, rng)
            if self.recency:
                weights *= self._recency_weights(slots, n_filled)
            return slots, weights

        slots = self._draw_without_priorities(count, n_filled, rng)
        while self.gaps is not None:  # Draw again for each autoreset step that was hit.
            misses = self.gaps.take(slots).nonzero()[0]
            if not len(misses):
                break
            slots[misses] = self._draw_without_priorities(len(misses), n_filled, rng)
        weights = np.empty(count, np.float32)  # With `fill`, this is quicker than `np.ones`.
        weights.fill(1)
        return slots, weights

    def _draw_without_priorities(self, count: int, n_filled: int, rng: Random) -> np.ndarray:
        """Draw ``count`` of the filled slots, those of autoreset steps included: uniformly, or by ``recency``."""
        if not self.recency:
            return integers(rng, n_filled, count)
        # Rank the slots from the oldest. By inverse transform sampling, a rank's chance goes as `rank ** recency`.
        ranks = (n_filled * rng.random(count) ** (1 / (1 + self.recency))).astype(np.int64)
        return (np.minimum(ranks, n_filled - 1) + self.pos * self.n_envs) % n_filled

    def _recency_weights(self, slots: np.ndarray, n_filled: int) -> np.ndarray:
        """Return each slot's chance of being drawn under ``recency``, divided by its chance under uniform sampling."""
        ranks = (slots - self.pos * self.n_envs) % n_filled
        power = 1 + self.recency
        chances = ((ranks + 1) / n_filled) ** power - (ranks / n_filled) ** power
        return (n_filled * chances).astype(np.float32)

    def _n_step_returns(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Sum the n-step return from each of ``slots`` on.

        :return: The slot of the last step, the number of steps, the return and the discount after it, each ``(B,)``.
        """
        newest_row = (self.pos - 1) % self.buffer_size
        ints = np.empty((2, len(slots)), np.int64)
        floats = np.empty((2, len(slots)), np.float32)
        gamma = float(self.gamma)
        sum_returns(slots, self.rewards, self.dones, self.timeouts, newest_row, self.n_steps, gamma, ints, floats)
        return ints[LAST_SLOTS], ints[LENGTHS], floats[RETURNS], floats[DISCOUNTS]

    def _observations_at(self, slots: np.ndarray, is_next: bool = False) -> Observations:
        """Return the raw observations, or next observations, in ``slots``. ``(B,) -> (B, ...)``."""
        if isinstance(self._stores, dict):
            return {key: store.get(slots, is_next) for key, store in self._stores.items()}
        return self._stores.get(slots, is_next)

    def _gather(self, slots: np.ndarray, weights: np.ndarray, env: VecNormalize | None) -> Batch:
        """Build the batch of the n-step transitions that start in ``slots``, normalised by ``env`` if that is given."""
        last_slots, lengths, returns, discounts = self._n_step_returns(slots)
        observations = self._observations_at(slots)
        next_observations = self._observations_at(last_slots, is_next=True)
        stored_actions = self.actions.reshape(-1, self.action_dim).take(slots, axis=0)
        actions = self._action_units.for_networks(stored_actions)
        batch = Batch(observations, actions, returns, next_observations, discounts, weights)
        batch.indices = slots
        batch.raw_observations = observations
        batch.raw_next_observations = next_observations

        if env is not None:
            batch.observations = env.normalize_obs(observations)
            batch.next_observations = env.normalize_obs(next_observations)
            # Sum the returns again, because each reward is scaled and clipped by itself.
            steps = np.arange(lengths.max())
            rewards = env.normalize_reward(self.rewards.take(slots[:, None] + steps * self.n_envs, mode="wrap"))
            is_in_return = steps < lengths[:, None]
            batch.rewards = (rewards * self.gamma**steps * is_in_return).sum(axis=1, dtype=np.float32)

        if self._masks is not None:
            masks_by_slot = self._masks.reshape(-1, *self._masks.shape[2:])
            batch.masks = masks_by_slot[slots, _MASK_BEFORE]
            batch.next_masks = masks_by_slot[last_slots, _MASK_AFTER]
            # Without the next state's mask there is no true target, so such a sample gets the weight 0, unless its
            # episode terminated. Allowing all actions there only keeps the target finite.
            is_unknown = ~batch.next_masks.any(axis=1)
            batch.weights = weights * ~(is_unknown & (discounts > 0))
            batch.next_masks[is_unknown] = True
        return batch

    # ---- Saving and loading

    def get_state(self) -> State:
        """Return the filled rows and their priorities. The arrays are views, which later steps may overwrite."""
        n_rows = self.size()
        state = {name: getattr(self, name)[:n_rows] for name in COLUMNS}
        state["pos"] = self.pos
        state["observations"] = map_observations(lambda store: store.get_state(n_rows), self._stores)
        if self._masks is not None:
            state["masks"] = self._masks[:n_rows]
        if self.gaps is not None:
            state["gaps"] = self.gaps[:n_rows]
        if self._priorities is not None:
            leaves = self._priorities.leaves[: n_rows * self.n_envs].reshape(n_rows, self.n_envs)
            state["priorities"] = {"leaves": leaves, "largest": self._priorities.largest, "alpha": self.priority_alpha}
        if self.demonstrations is not None:
            state["demonstrations"] = self.demonstrations.get_state()
        return state

    def set_state(self, state: State) -> None:
        """Replace the contents with those from ``get_state``. The buffer grows if they would not fit.

        A damaged state gets a ``ValueError`` that starts with "it" or "its", to follow the name of its file.
        """
        n_rows = len(state["rewards"])
        saved_pos = int(state["pos"])
        if not 0 <= saved_pos <= n_rows:
            raise ValueError("its write position lies outside its rows")
        self._allocate(max(self.buffer_size, n_rows))

        # Row `i` becomes the saved row `order[i]`. With room to spare, the ring is unrolled to start at its oldest row.
        self.full = n_rows == self.buffer_size
        if self.full:
            self.pos = saved_pos % n_rows
            order = np.arange(n_rows)
        else:
            self.pos = n_rows
            order = np.roll(np.arange(n_rows), -saved_pos)

        for name in COLUMNS:
            _fill_rows(getattr(self, name), state[name], order, name)
        if "gaps" in state:
            self.gaps = np.zeros(self.rewards.shape, bool)
            _fill_rows(self.gaps, state["gaps"], order, "gaps")
            if self.gaps.all(axis=1).any():  # Sampling could then draw again for ever.
                raise ValueError("it has a row without any transition")
        self._stores = map_observations(
            lambda store, saved: restored_store(store, saved, order), self._stores, state["observations"]
        )
        if self._masks is not None:
            if "masks" not in state:
                raise ValueError("it holds no action masks, which `use_masking=True` needs")
            _fill_rows(self._masks, state["masks"], order, "masks")
        self._restore_priorities(state, order)

        self.demonstrations = None
        if "demonstrations" in state:
            self.demonstrations = self._empty_demonstrations(len(state["demonstrations"]["rewards"]))
            self.demonstrations.set_state(state["demonstrations"])

    def _restore_priorities(self, state: State, order: np.ndarray) -> None:
        """Fill the sum tree, if there is one. Transitions that were saved without priorities all get the same."""
        if self._priorities is None:
            return
        shape = (len(order), self.n_envs)
        saved = state.get("priorities", {"leaves": np.ones(shape), "largest": 1.0, "alpha": 1.0})
        leaves = check_array(saved["leaves"], shape, np.float64, "priorities")[order]
        self._priorities.restore(leaves.ravel(), float(saved["largest"]), float(saved["alpha"]))
        if self.gaps is not None:
            self._priorities.exclude(np.flatnonzero(self.gaps))

    def _empty_demonstrations(self, size: int) -> "ReplayBuffer":
        """Make a buffer for ``size`` demonstrated transitions, with one environment and this buffer's options."""
        options = {name: getattr(self, name) for name in OPTIONS}
        return ReplayBuffer(size, self.observation_space, self.action_space, self.device, **options)


def _fill_rows(array: np.ndarray, saved: np.ndarray, order: np.ndarray, name: str) -> None:
    """Check a saved array, and copy its row ``order[i]`` to row ``i`` of ``array``."""
    n_rows = len(order)
    array[:n_rows] = check_array(saved, (n_rows, *array.shape[1:]), array.dtype, name)[order]
