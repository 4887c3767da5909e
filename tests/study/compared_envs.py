"""Named with --gym-packages."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Pays(gym.Env):
    """Two steps that pay `pay` each. Training on seed 1 meets `trouble` while a file of that name exists."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, trouble=None):
        self.pay, self.trouble = pay, trouble

    def reset(self, seed=None, options=None):
        if seed == 1 and self.trouble and os.path.exists(self.trouble):
            if self.trouble == "exit":
                os._exit(7)
            if self.trouble == "stall":
                Path("pid").write_text(str(os.getpid()))
                time.sleep(600)
            raise RuntimeError("out of order")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, False, False, {}


gym.register("Pays-v0", Pays, max_episode_steps=2)
