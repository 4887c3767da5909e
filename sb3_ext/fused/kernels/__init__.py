"""The functions that Numba compiles, and that do the arithmetic when a recording runs.

Start with ``base``, which says what a kernel and an instruction are. ``sequence`` runs many instructions in one call
from Python. The other modules hold the kernels themselves.

Kernels are compiled with reassociation: the compiler may reorder sums and products. So splitting a loop, or reading
its operands in another order, can change the last bits of a result, and with them every seeded run. Compare the
weights of a seeded run before and after such an edit. For the same reason, some long kernels stay in one piece.
"""
