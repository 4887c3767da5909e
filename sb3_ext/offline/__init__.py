"""Learning from logs: ``read_table`` reads them, and ``estimate_return`` estimates what a model would earn by them.

The training itself is each off-policy model's ``learn_offline``, which uses these estimates too.
"""

# Start reading at `estimation.py`. `read_table` is defined in `sb3_ext/datasets/`.
from sb3_ext.datasets.table_transitions import read_table
from sb3_ext.offline.estimation import Estimate, estimate_return

__all__ = ["Estimate", "estimate_return", "read_table"]
