"""N-step returns, summed from a replay buffer's one-step rewards at the time of sampling.

Nothing that is stored depends on ``n_steps`` or ``gamma``, so both can change during a run.
"""

import numpy as np

from sb3_ext.utils.jit import kernel

# The results come in two arrays of two rows each, since every further array costs time in each update.
LAST_SLOTS = 0  # In the integer array: the slot of the last step of each return.
LENGTHS = 1  # In the integer array: how many steps were summed, which is k.
RETURNS = 0  # In the float array: the discounted sum of their rewards.
DISCOUNTS = 1  # In the float array: gamma^k, or 0 after termination.


@kernel
def sum_returns(
    slots: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    newest_row: int,
    n_steps: int,
    gamma: float,
    integer_results: np.ndarray,
    float_results: np.ndarray,
) -> None:
    """Sum up to ``n_steps`` rewards from each of ``slots`` on. Stop at an episode's end, and at the newest row.

    ``slots`` is ``(B,)``, and the buffer's three arrays are ``(rows, n_envs)``. The results are written into the last
    two arguments, each ``(2, B)``.
    """
    n_rows, n_envs = rewards.shape
    for i in range(len(slots)):
        row, env = divmod(slots[i], n_envs)
        total = np.float64(rewards[row, env])
        discount = gamma
        length = 1
        while length < n_steps and row != newest_row and not dones[row, env] and not timeouts[row, env]:
            row = (row + 1) % n_rows
            total += discount * rewards[row, env]
            discount *= gamma
            length += 1
        is_terminal = dones[row, env] and not timeouts[row, env]

        integer_results[LAST_SLOTS, i] = row * n_envs + env
        integer_results[LENGTHS, i] = length
        float_results[RETURNS, i] = total
        float_results[DISCOUNTS, i] = 0.0 if is_terminal else discount
