"""Explorers, which choose an off-policy model's actions while it trains.

Start with ``explorer.py``, which has the interface and epsilon-greedy. ``param_noise.py`` has parameter noise, and
``loops.py`` what ``auto`` adds to epsilon-greedy while rewards are rare.
"""

from sb3_ext.exploration.explorer import EpsilonGreedy, Explorer, Step

__all__ = ["EpsilonGreedy", "Explorer", "Step"]
