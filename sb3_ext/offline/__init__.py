"""Learning from logs: reading them, and judging a policy by them."""

from sb3_ext.offline.estimation import Estimate, estimate_return
from sb3_ext.offline.tables import read_table

__all__ = ["Estimate", "estimate_return", "read_table"]
