"""Small problems in their own units, each with the rule that a practitioner would start from.

Importing this registers them, and each of Gymnasium's tasks below in odd units: `--gym-packages benchmarks.tasks`.
A rule's constants are the best of a grid, which `python -m benchmarks.tasks` searches again.
"""

from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def readings(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class Task(gym.Env):
    steps: int
    best_constants: tuple
    grid: tuple

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start(self.np_random)
        return np.array(self.observe(), np.float32), {}

    def step(self, action):
        reward = self.advance(action, self.np_random)
        self.time += 1
        return np.array(self.observe(), np.float32), float(reward), False, False, {}

    def clock(self, period: int) -> tuple[float, float]:
        return np.sin(2 * np.pi * self.time / period), np.cos(2 * np.pi * self.time / period)


class Stock(Task):
    """Order 0 to 7 pallets of 40 units, which arrive a day later. Weekends sell more. Rewards are profits in euros."""

    observation_space, action_space, steps = readings(4), spaces.Discrete(8), 56
    best_constants, grid = (220, 440), (range(100, 301, 20), range(240, 561, 40))
    demand = (50, 40, 40, 60, 110, 170, 90)

    def start(self, rng):
        self.stock, self.ordered = rng.integers(200), 0

    def observe(self):
        return self.stock, self.ordered, *self.clock(7)

    def advance(self, action, rng):
        sold = min(self.stock, rng.gamma(16, self.demand[self.time % 7] / 16) // 1)
        self.stock, self.ordered = min(self.stock - sold + self.ordered, 600), 40 * int(action)
        return 9 * sold - 5 * self.ordered - 120 * (action > 0) - 0.5 * self.stock

    @staticmethod
    def rule(observation, reorder_at, up_to):
        """An (s, S) policy."""
        position = observation[0] + observation[1]
        return min(round((up_to - position) / 40), 7) if position <= min(reorder_at, up_to) else 0


class Queue(Task):
    """Stop a server, start one or do neither, as load follows the day. Servers, starts and waiting cost cents."""

    observation_space, action_space, steps = readings(4), spaces.Discrete(3), 96
    best_constants, grid = (0, 85, 2), ((0, 20, 40), range(10, 161, 15), range(1, 8))

    def start(self, rng):
        self.waiting, self.servers = 0, 4

    def observe(self):
        return self.waiting, self.servers, *self.clock(48)

    def advance(self, action, rng):
        self.servers = min(max(self.servers + int(action) - 1, 1), 10)
        arrivals = rng.poisson(450 + 300 * self.clock(48)[0])
        self.waiting = min(max(self.waiting + arrivals - 100 * self.servers, 0), 2000)
        return -(800 * self.servers + 900 * (action == 2) + 6 * self.waiting)

    @staticmethod
    def rule(observation, stop_at, start_at, fewest):
        """An autoscaler with two thresholds, and a floor on its servers."""
        return 2 if observation[0] > start_at else 0 if observation[0] <= stop_at and observation[1] > fewest else 1


class Thermostat(Task):
    """Heat a room with up to 6,000 W, each half hour. Power is dear in the evening, and cold costs only by day."""

    observation_space, action_space, steps = readings(4), spaces.Box(0, 6000, (1,), np.float32), 96
    best_constants, grid = (294, 286, 2000), ((293, 293.5, 294, 294.5), range(280, 295, 2), (1000, 2000, 4000))

    def start(self, rng):
        self.inside, self.weather = rng.uniform(290, 295), rng.uniform(272, 282)

    def outside(self):
        return self.weather - 4 * self.clock(48)[1]

    def observe(self):
        return self.inside, self.outside(), *self.clock(48)

    def advance(self, action, rng):
        watts, hour = float(action[0]), self.time % 48 / 2
        self.inside += (watts - 150 * (self.inside - self.outside())) / 2500 + rng.normal(0, 0.05)
        price = 0.6 if 16 <= hour < 20 else 0.25
        return -(price * watts / 2000 + 0.15 * (7 <= hour < 22) * (self.inside - 294) ** 2)

    @staticmethod
    def rule(observation, day, night, gain):
        """Proportional control with weather compensation, and a night setback."""
        hour = np.arctan2(observation[2], observation[3]) % (2 * np.pi) * 12 / np.pi
        wanted = day if 4.9 <= hour < 21.9 else night
        return np.clip([150 * (wanted - observation[1]) + gain * (wanted - observation[0])], 0, 6000).astype(np.float32)


class Battery(Task):
    """Charge or discharge 4,000 kWh at up to 1,000 kW, each hour. Prices are per MWh, and hard use wears it."""

    observation_space, action_space, steps = readings(4), spaces.Box(-1000, 1000, (1,), np.float32), 72
    best_constants, grid = (60, 95, 800), (range(50, 81, 5), range(80, 111, 5), (400, 600, 800, 1000))

    def start(self, rng):
        self.charge, self.shock = 0.0, rng.normal(0, 15)

    def price(self):
        return 80 - 35 * self.clock(24)[0] - 15 * self.clock(12)[0] + self.shock

    def observe(self):
        return self.charge, self.price(), *self.clock(24)

    def advance(self, action, rng):
        power = min(max(float(action[0]), -self.charge), 4000 - self.charge)
        cost = self.price() * power / 1000 * (1.05 if power > 0 else 0.95) + 12 * (power / 1000) ** 2
        self.charge, self.shock = self.charge + power, 0.9 * self.shock + rng.normal(0, 6.5)
        return -cost

    @staticmethod
    def rule(observation, buy_below, sell_above, power):
        """Buy low and sell high."""
        return np.array([power * (int(observation[1] < buy_below) - int(observation[1] > sell_above))], np.float32)


class OddUnits(gym.Wrapper):
    """Each observation entry is shifted and scaled, by 1e-4 to 1e4, and rewards are multiplied by ``factor``."""

    def __init__(self, env: gym.Env, factor: float):
        super().__init__(env)
        size = env.observation_space.shape[0]
        self.observation_space, self.factor = readings(size), factor
        self.scale, self.shift = np.resize([1e3, 1e-4, 50, 1e4, 1e-2], size), np.resize([5, -20, 0], size)

    def _observed(self, observation):
        return ((observation + self.shift) * self.scale).astype(np.float32)

    def reset(self, **keywords):
        observation, info = self.env.reset(**keywords)
        return self._observed(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self._observed(observation), float(reward) * self.factor, *rest


def _in_odd_units(env_id: str, factor: float) -> gym.Env:
    return OddUnits(gym.make(env_id), factor)


OWN = {f"{task.__name__}-v0": task for task in (Stock, Queue, Thermostat, Battery)}
REWARD_FACTORS = {"CartPole-v1": 1e4, "Acrobot-v1": 1e-2, "LunarLander-v3": 1e3, "Pendulum-v1": 1e-2}
for name, task in OWN.items():
    gym.register(name, task, max_episode_steps=task.steps)
for name, factor in REWARD_FACTORS.items():
    gym.register(f"Odd{name}", partial(_in_odd_units, name, factor))


def rule_score(env_id: str, episodes: int, seed: int, constants: tuple | None = None) -> float:
    """On the episodes that ``sb3_ext.evaluate`` plays with this seed."""
    env, task, total = gym.make(env_id), OWN[env_id], 0.0
    for episode in range(episodes):
        observation = env.reset(seed=None if episode else seed)[0]
        for _ in range(task.steps):
            observation, reward, *_ = env.step(task.rule(observation, *(constants or task.best_constants)))
            total += reward
    return total / episodes


if __name__ == "__main__":
    for name, task in OWN.items():
        print(name, max((rule_score(name, 20, 0, constants), constants) for constants in product(*task.grid)))
