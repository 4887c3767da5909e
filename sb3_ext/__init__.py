"""Value-based methods, parameter noise and imitation for Stable-Baselines3."""

from sb3_ext.utils import command_path  # noqa: F401  It has to run before any other import.

# isort: split
from sb3_ext import callbacks, distributed, experts, offline, schedules, wrappers
from sb3_ext._version import __version__
from sb3_ext.algorithms.a2c import A2C
from sb3_ext.algorithms.c51 import C51, Rainbow
from sb3_ext.algorithms.ddpg import DDPG
from sb3_ext.algorithms.dqn import DQN
from sb3_ext.algorithms.naf import NAF
from sb3_ext.algorithms.ppo import PPO, MaskablePPO
from sb3_ext.algorithms.qrdqn import IQN, QRDQN
from sb3_ext.algorithms.sac import SAC, TQC
from sb3_ext.algorithms.td3 import D4PG, TD3
from sb3_ext.distributed.a3c import A3C
from sb3_ext.evaluation import evaluate, evaluate_episodes
from sb3_ext.loading.load_model import load
from sb3_ext.registry import register

__all__ = ["A2C", "A3C", "C51", "D4PG", "DDPG", "DQN", "IQN", "NAF", "PPO", "QRDQN", "SAC", "TD3", "TQC"]
__all__ += ["MaskablePPO", "Rainbow"]
__all__ += ["__version__", "evaluate", "evaluate_episodes", "load", "register"]
__all__ += ["callbacks", "distributed", "experts", "offline", "schedules", "wrappers"]
