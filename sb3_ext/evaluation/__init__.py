"""Playing whole episodes, and scoring a model or a hand-written controller on them.

Start with ``evaluate`` in ``scoring.py``. It wraps the model in a ``Player`` (``playing.py``), which applies its masks
and normalisation, and hands that to the loop in ``episodes.py``. Everything in this package that plays episodes outside
training goes through that loop. ``scorekeepers.py`` tells the loop when an episode is over, and what it has earned.
"""

from sb3_ext.evaluation.episodes import MAX_EPISODE_STEPS
from sb3_ext.evaluation.scoring import evaluate, evaluate_episodes

__all__ = ["MAX_EPISODE_STEPS", "evaluate", "evaluate_episodes"]
