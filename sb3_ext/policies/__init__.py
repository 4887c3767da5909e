"""Policies and their networks, which are SB3's with more options, and the heads that give their outputs a meaning.

Start with ``base.py``, which shows how an option gets from a policy to its networks. Then read one family:
``discrete.py`` (DQN, C51, QR-DQN, IQN), ``continuous.py`` (DDPG, TD3, NAF), ``soft.py`` (SAC, TQC) or
``actor_critic.py`` (A2C). ``heads.py`` says what a value network's outputs mean and how they learn. ``layers.py`` and
``extractors.py`` have the building blocks, and ``scale.py`` has the statistics of ``auto_scale``.
"""

from sb3_ext.policies.extractors import A3CCNN, GridCNN, ImpalaCNN
from sb3_ext.policies.heads import Head, Learned
from sb3_ext.policies.vision.boards import BoardCNN
from sb3_ext.policies.vision.dicts import GridsInDict
from sb3_ext.policies.vision.frames import FrameCNN

__all__ = ["A3CCNN", "BoardCNN", "FrameCNN", "GridCNN", "GridsInDict", "Head", "ImpalaCNN", "Learned"]
