"""Tasks whose state is not all in view, and a wrapper that shows more than there is to see."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.tasks import Task, readings


class Cue(gym.Env):
    """The first observation is -1 or 1. After 10 to 30 steps comes a prompt, where the matching action pays 1."""

    observation_space, action_space = spaces.Box(-1, 1, (2,), np.float32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(10, 31)
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.left -= 1
        is_answer = self.left < 0
        return np.array([0, self.left == 0], np.float32), float(is_answer and action == self.cue), is_answer, False, {}


class Supply(Task):
    """Order 0 to 4 pallets of 25 units, which arrive ten days later. Demand that is not met waits, at a cost."""

    action_space, steps, lead_time = spaces.Discrete(5), 200, 10

    def __init__(self, shows_orders: bool = False):
        self.shown = self.lead_time * shows_orders
        self.observation_space = readings(1 + self.shown)

    def start(self, rng):
        self.stock, self.orders = rng.integers(100), [50] * self.lead_time

    def observe(self):
        return self.stock, *self.orders[: self.shown]

    def advance(self, action, rng):
        demand, self.orders = rng.gamma(4, 12.5) // 1, [*self.orders, 25 * int(action)]
        self.stock = min(max(self.stock + self.orders.pop(0) - demand, -500), 500)
        return 4 * demand - 0.5 * max(self.stock, 0) - 2 * max(-self.stock, 0)


def without(env_id: str, hidden: list[int]) -> gym.Env:
    env = gym.make(env_id)
    space = readings(env.observation_space.shape[0] - len(hidden))
    return gym.wrappers.TransformObservation(env, lambda observation: np.delete(observation, hidden), space)


class Cluttered(gym.ObservationWrapper):
    """Adds entries of pure noise. They have a generator of their own, so that the episodes stay the same."""

    def __init__(self, env: gym.Env, size: int):
        super().__init__(env)
        self.size, self.observation_space = size, readings(env.observation_space.shape[0] + size)
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng([seed, 1])
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return np.concatenate([observation, self.rng.standard_normal(self.size, np.float32)])


gym.register("Cue-v0", Cue)
gym.register("Supply-v0", Supply, max_episode_steps=Supply.steps)
gym.register("SupplyShown-v0", Supply, max_episode_steps=Supply.steps, kwargs={"shows_orders": True})
gym.register("CartPoleNoVelocity-v1", lambda: without("CartPole-v1", [1, 3]), disable_env_checker=True)
gym.register("PendulumNoVelocity-v1", lambda: without("Pendulum-v1", [2]), disable_env_checker=True)
