"""Comparing and tuning over several seeds. Needs the extra ``[study]``."""

from sb3_ext.study.comparison import Comparison, compare
from sb3_ext.study.tuning import Tuning, tune

__all__ = ["Comparison", "Tuning", "compare", "tune"]
