"""The rl_zoo3 adapter, described in docs/zoo.md. Only ``register`` is public."""

from functools import partial
from importlib.util import find_spec

import sb3_ext
from sb3_ext import policies, schedules

__all__ = ["register"]

# Lower case, or the zoo's plots would not find the runs.
_IDS = {
    "ext_dqn": "DQN",
    "c51": "C51",
    "ext_qrdqn": "QRDQN",
    "iqn": "IQN",
    "rainbow": "Rainbow",
    "naf": "NAF",
    "ext_ddpg": "DDPG",
    "ext_td3": "TD3",
    "d4pg": "D4PG",
    "ext_a2c": "A2C",
    "a3c": "A3C",
}


def _require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise ImportError(
            f"This needs the zoo extra ({', '.join(missing)} not found). "
            "In a checkout of sb3_ext, run: pip install '.[zoo]'"
        )


def register() -> None:
    """Add this package's ids to rl_zoo3, with their configs and search spaces. The stock ids stay as they are.

    Call it before the zoo's ``train()`` or ``enjoy()``, or before making an ``ExperimentManager``.
    """
    _require("rl_zoo3", "requests", "pandas")
    from rl_zoo3 import hyperparams_opt, utils

    from sb3_ext.zoo import manager, patches, search

    for algo, name in _IDS.items():
        utils.ALGOS[algo] = getattr(sb3_ext, name)
        hyperparams_opt.HYPERPARAMS_SAMPLER[algo] = partial(search.sample, algo)
        hyperparams_opt.HYPERPARAMS_CONVERTER[algo] = search.convert
    names = [policies.ImpalaCNN, policies.GridCNN, policies.A3CCNN, schedules.linear, schedules.sigmoid, sb3_ext]
    patches.install(_IDS, manager.Manager, {value.__name__: value for value in names})  # type: ignore[attr-defined]
