"""Replay: one buffer in which priorities, n-step returns, frame sharing and demonstrations combine."""

from sb3_ext.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
