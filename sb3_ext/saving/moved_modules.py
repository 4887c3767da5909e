"""Opening the pickles of earlier releases, which name classes by modules that have moved since.

A file holds a pickle only for what is not plain data, such as a buffer of the user's class or ``include=["env"]``.
When you move or rename a class that such an object may hold, add it here.
"""

import pickle
from typing import IO, Any

# The former place of a whole module, or of one name in it, and the present one.
MOVED = {
    "sb3_ext._spaces": "sb3_ext.envs.actions",
    "sb3_ext._flattening": "sb3_ext.envs.flattening",
    "sb3_ext._vec_envs": "sb3_ext.envs.vec_envs",
    "sb3_ext._vec_envs.FromVectorEnv": "sb3_ext.envs.gymnasium_vector.FromVectorEnv",
    "sb3_ext.exploration.masking": "sb3_ext.envs.masking",
    "sb3_ext.saving.gym_statistics": "sb3_ext.normalization.gymnasium_wrappers",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        present = MOVED.get(f"{module}.{name}")
        if present is not None:
            module, _, name = present.rpartition(".")
        return super().find_class(MOVED.get(module, module), name)


def unpickle(file: IO[bytes]) -> Any:
    """Load a pickle of any release. This runs whatever code it holds, so it is only for a file that is trusted."""
    return _Unpickler(file).load()
