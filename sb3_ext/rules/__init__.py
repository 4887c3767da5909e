"""The update rules: how each algorithm turns a batch into a gradient step.

Each rule is plain torch, written once, and ``sb3_ext.fused`` makes it fast. Start with ``base.py`` for the interface,
and ``naf.py`` for the shortest example. ``q_learning.py`` serves every class with discrete actions, ``ddpg.py`` serves
DDPG, TD3 and D4PG, and ``sac.py`` builds SAC and TQC on that. The formulas themselves are in ``sb3_ext.losses``.
"""

from sb3_ext.fused.engine import Loss
from sb3_ext.rules.base import Clock, Rule, Trained, Update

__all__ = ["Clock", "Loss", "Rule", "Trained", "Update"]
