"""The update rules. Each is plain torch, written once; ``sb3_ext.fused`` makes it fast."""

from sb3_ext.fused.engine import Loss
from sb3_ext.rules.base import Clock, Rule, Trained, Update

__all__ = ["Clock", "Loss", "Rule", "Trained", "Update"]
