"""Ordering three products at once, with stock in units and profit in euros. Nothing is tuned or scaled by hand."""

from itertools import product

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext import DQN, evaluate

PALLET, SHELF = np.array([40, 20, 100]), np.array([400, 200, 1000])  # In units.
PRICE, COST, STORAGE = np.array([9, 25, 3]), np.array([5, 15, 1.8]), np.array([0.5, 1.2, 0.15])  # For one unit.
DELIVERY = 120  # For each product that is ordered.
PALLETS_SOLD = np.array([1.2, 1, 1, 1.5, 2.8, 4.2, 2.2])  # On average, from Monday to Sunday.
CHOICES, DAYS = 7, 56


class Shop(gym.Env):
    """Each evening, order 0 to 6 pallets of each product. They are on the shelf in the morning."""

    observation_space = spaces.Dict(stock=spaces.Box(0, SHELF, (3,), np.float32), weekday=spaces.Discrete(7))
    action_space = spaces.MultiDiscrete([CHOICES] * 3)

    def observe(self):
        return {"stock": self.stock.astype(np.float32), "weekday": self.weekday}

    def action_masks(self):
        """No more than fits on the shelf: the first product's choices, then the second's and the third's."""
        return (self.stock[:, None] + PALLET[:, None] * np.arange(CHOICES) <= SHELF[:, None]).ravel()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.weekday = self.np_random.integers(SHELF // 2), 0
        return self.observe(), {}

    def step(self, action):
        bought, demand = PALLET * action, self.np_random.gamma(16, PALLET * PALLETS_SOLD[self.weekday] / 16) // 1
        sold = np.minimum(self.stock + bought, demand)
        self.stock, self.weekday = self.stock + bought - sold, (self.weekday + 1) % 7
        profit = PRICE @ sold - COST @ bought - STORAGE @ self.stock - DELIVERY * np.count_nonzero(action)
        return self.observe(), float(profit), False, False, {}


def make_shop():
    return gym.wrappers.TimeLimit(Shop(), DAYS)  # The shop stays open, so the end is no termination.


def rule_score(reorder_at, up_to, episodes=20):
    """The usual (s, S) rule, in pallets, on the days that `evaluate` plays with seed 0."""
    env, total = make_shop(), 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=None if episode else 0)
        for _ in range(DAYS):
            pallets = observation["stock"] / PALLET
            order = np.clip((up_to - pallets).round(), 0, CHOICES - 1) * (pallets <= reorder_at)
            observation, profit, *_ = env.step(order.astype(int))
            total += profit
    return total / episodes


if __name__ == "__main__":
    model = DQN.auto(make_shop(), seed=0).learn(50_000)
    print(f"The agent makes {evaluate(model, make_shop(), 20, seed=0).mean():,.0f} euros in eight weeks.")
    best = max(rule_score(*levels) for levels in product((0.5, 1, 2, 3), range(3, 8)))
    print(f"The best (s, S) rule makes {best:,.0f}.")
