"""The rl_zoo3 adapter, described in docs/zoo.md. Only ``register`` is public."""

from functools import partial

import sb3_ext
from sb3_ext import policies, schedules
from sb3_ext.registry import ALGORITHMS
from sb3_ext.utils.extras import require

__all__ = ["register"]


def _ids() -> dict[str, str]:
    """The zoo's id of each registered algorithm, and the name of its class."""
    return {cls.registration.zoo_id: name for name, cls in ALGORITHMS.items() if cls.registration.zoo_id}


_IDS = _ids()


def register() -> None:
    """Add each registered algorithm to rl_zoo3, with its config and search space. The stock ids stay as they are.

    Call it before the zoo's ``train()`` or ``enjoy()``, or before making an ``ExperimentManager``.
    """
    require("zoo", "This", "rl_zoo3", "requests", "pandas")
    from rl_zoo3 import hyperparams_opt, utils

    from sb3_ext.zoo import manager, patches, search

    _IDS.update(_ids())  # The program may have registered its own since.
    for algo, name in _IDS.items():
        utils.ALGOS[algo] = cls = ALGORITHMS[name]
        hyperparams_opt.HYPERPARAMS_SAMPLER[algo] = partial(search.sample, cls.registration.search)
        hyperparams_opt.HYPERPARAMS_CONVERTER[algo] = search.convert
    names = [policies.ImpalaCNN, policies.GridCNN, policies.A3CCNN, schedules.linear, schedules.sigmoid, sb3_ext]
    patches.install(_IDS, manager.Manager, {value.__name__: value for value in names})  # type: ignore[attr-defined]
