"""Compare and tune over several seeds. Needs the extra ``[study]``.

A *case* is one thing to score, a *run* is one case on one seed, and a *study* holds the cases and their results. Start
at ``cases``, which defines them, and then read ``comparison`` or ``tuning``, which are the public functions.

- ``own_cases`` makes cases of a program's models and controllers, and ``zoo_cases`` of the zoo's configs.
- ``running`` trains the runs, in the processes of ``workers``. ``curve`` records their learning curves.
- ``tables`` and ``plot`` report the results, with ``statistics``.
- ``code`` and ``definitions`` notice when the code of a stored run has changed.
"""

from sb3_ext.study.comparison import Comparison, compare
from sb3_ext.study.tuning import Tuning, tune

__all__ = ["Comparison", "Tuning", "compare", "tune"]
