"""Playing whole episodes, and scoring a model or a rule on them.

``episodes.py`` has the one loop. Everything in this package that plays episodes outside training goes through it.
"""

from sb3_ext.evaluation.episodes import MAX_EPISODE_STEPS
from sb3_ext.evaluation.scoring import evaluate

__all__ = ["MAX_EPISODE_STEPS", "evaluate"]
