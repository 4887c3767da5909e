"""The rl_zoo3 adapter, described in docs/zoo.md. Only ``register`` is public.

Start at ``manager``, the subclass of the zoo's ``ExperimentManager`` that trains this package's ids.

- ``settings`` turns a config into checked hyperparameters, with ``yaml_files`` and ``names``. An *entry* is the part
  of a config that is for one environment.
- ``runs`` is a run's folder with its checkpoints. ``run_files`` and ``imports`` read it without running its code.
- ``search`` samples hyperparameters for ``--optimize``.
- ``patches`` holds all that is replaced in the zoo.
"""

from functools import partial

import sb3_ext
from sb3_ext import policies, schedules
from sb3_ext.registry import ALGORITHMS
from sb3_ext.utils.extras import require

__all__ = ["register"]


def _registered_ids() -> dict[str, str]:
    """Map the zoo id of each registered algorithm to the name of its class."""
    return {cls.registration.zoo_id: name for name, cls in ALGORITHMS.items() if cls.registration.zoo_id}


# "Our ids", as against the zoo's own such as `ppo`. `register` brings this dict up to date.
ZOO_IDS = _registered_ids()


def register() -> None:
    """Add each registered algorithm to rl_zoo3, with its config and search space. The zoo's own ids stay as they are.

    Call it before the zoo's ``train()`` or ``enjoy()``, or before making an ``ExperimentManager``.
    """
    require("zoo", "This", "rl_zoo3", "requests", "pandas")
    from rl_zoo3 import hyperparams_opt, utils

    from sb3_ext.zoo import manager, patches, search

    ZOO_IDS.update(_registered_ids())  # The program may have registered algorithms of its own since the import.
    for algo, class_name in ZOO_IDS.items():
        cls = ALGORITHMS[class_name]
        utils.ALGOS[algo] = cls
        hyperparams_opt.HYPERPARAMS_SAMPLER[algo] = partial(search.sample, cls.registration.search)
        hyperparams_opt.HYPERPARAMS_CONVERTER[algo] = search.convert
    names_for_configs = {
        "ImpalaCNN": policies.ImpalaCNN,
        "GridCNN": policies.GridCNN,
        "BoardCNN": policies.BoardCNN,
        "FrameCNN": policies.FrameCNN,
        "GridsInDict": policies.GridsInDict,
        "A3CCNN": policies.A3CCNN,
        "linear": schedules.linear,
        "sigmoid": schedules.sigmoid,
        "sb3_ext": sb3_ext,
    }
    patches.install(ZOO_IDS, manager.Manager, names_for_configs)
