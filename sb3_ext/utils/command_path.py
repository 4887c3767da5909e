"""``python -m sb3_ext`` puts the current folder first on the path, where a stranger's ``numpy.py`` would be imported.

The package is imported before its ``__main__`` runs, so this has to be its first import.
"""

import os
import sys

_module = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else ""
if _module.removeprefix("-m") == "sb3_ext" and sys.path[0] == os.getcwd():
    del sys.path[0]
