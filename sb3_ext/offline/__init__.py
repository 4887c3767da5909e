"""Learning from logs: reading them, and judging a policy by them."""

from sb3_ext.datasets.table_transitions import read_table
from sb3_ext.offline.estimation import Estimate, estimate_return

__all__ = ["Estimate", "estimate_return", "read_table"]
