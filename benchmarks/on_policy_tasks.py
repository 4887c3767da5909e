"""Two tasks with action masks: a board game, and one that also needs a memory."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.hidden_tasks import Cue

ROWS, COLUMNS = 6, 7
OWN, OPPONENT = 0, 1


class ConnectFour(gym.Env):
    """Against a player who wins if it can, blocks if it must, and otherwise moves at random.

    A win pays 1 and a loss -1. The observation has a plane for each player's stones.
    """

    observation_space = spaces.Box(0, 1, (2, ROWS, COLUMNS), np.float32)
    action_space = spaces.Discrete(COLUMNS)

    def _stone(self, column: int) -> int:
        """The bit of the lowest free cell in a column. Each column has a spare bit, so that no line wraps around."""
        return 1 << ((ROWS + 1) * column + self.heights[column])

    def _would_win(self, player: int, column: int) -> bool:
        stones = self.stones[player] | self._stone(column)
        for direction in (1, ROWS, ROWS + 1, ROWS + 2):  # Up, one diagonal, across, the other diagonal.
            pairs = stones & (stones >> direction)
            if pairs & (pairs >> 2 * direction):
                return True
        return False

    def _play(self, player: int, column: int) -> bool:
        """Drop a stone, and return whether it wins."""
        has_won = self._would_win(player, column)
        self.stones[player] |= self._stone(column)
        self.board[player, self.heights[column], column] = 1
        self.heights[column] += 1
        return has_won

    def _reply(self) -> bool:
        free = [column for column in range(COLUMNS) if self.heights[column] < ROWS]
        urgent = [column for player in (OPPONENT, OWN) for column in free if self._would_win(player, column)]
        return self._play(OPPONENT, urgent[0] if urgent else free[self.np_random.integers(len(free))])

    def _is_full(self) -> bool:
        return sum(self.heights) == ROWS * COLUMNS

    def action_masks(self) -> np.ndarray:
        return np.array(self.heights) < ROWS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stones = [0, 0]
        self.heights = [0] * COLUMNS
        self.board = np.zeros((2, ROWS, COLUMNS), np.float32)
        if self.np_random.integers(2):
            self._reply()
        return self.board.copy(), {}

    def step(self, action):
        reward = 0.0
        if self._play(OWN, int(action)):
            reward = 1.0
        elif not self._is_full() and self._reply():
            reward = -1.0
        return self.board.copy(), reward, reward != 0 or self._is_full(), False, {}


class MaskedCue(Cue):
    """The cue task with a third action, to wait. It is the only one allowed before the prompt, and barred at it."""

    action_space = spaces.Discrete(3)

    def action_masks(self) -> np.ndarray:
        is_prompt = self.left == 0
        return np.array([is_prompt, is_prompt, not is_prompt])


gym.register("ConnectFour-v0", ConnectFour)
gym.register("MaskedCue-v0", MaskedCue)
