"""Value-based methods, parameter noise and imitation for Stable-Baselines3."""

from sb3_ext._version import __version__
from sb3_ext.algorithms.c51 import C51, Rainbow
from sb3_ext.algorithms.ddpg import DDPG
from sb3_ext.algorithms.dqn import DQN
from sb3_ext.algorithms.naf import NAF
from sb3_ext.algorithms.qrdqn import IQN, QRDQN
from sb3_ext.loading import load

__all__ = ["C51", "DDPG", "DQN", "IQN", "NAF", "QRDQN", "Rainbow", "__version__", "load"]
