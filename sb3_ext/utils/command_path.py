"""Taking the current folder off ``sys.path`` when the program is ``python -m sb3_ext``.

Python puts that folder first, so a ``numpy.py`` in a downloaded folder would be imported and run. The package is
imported before its ``__main__`` runs, so this module does its work on import, and has to be the package's first.
"""

import os
import sys


def _module_being_started() -> str | None:
    """Return the module that ``python -m`` is about to run, or None if the program was started in another way."""
    if sys.argv[:1] != ["-m"]:  # While Python looks for the module, that stands in place of its name.
        return None
    argument = sys.orig_argv[-len(sys.argv)]
    return argument.removeprefix("-m")  # It may be written without a space, as in `-msb3_ext`.


if _module_being_started() == "sb3_ext" and sys.path[0] == os.getcwd():
    del sys.path[0]
