"""How a model chooses its actions while it trains."""

from sb3_ext.exploration.explorer import EpsilonGreedy, Explorer, Step

__all__ = ["EpsilonGreedy", "Explorer", "Step"]
