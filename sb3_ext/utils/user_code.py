"""The one test for whether code is the user's.

The fast paths and the exports do what the libraries' own methods would do, without calling them. That is right only
while the user has replaced none of those methods, so each such place asks here first.

A function is judged by the module in which its code was written. Its ``__module__`` cannot tell, because
``functools.wraps`` copies that from the function that it wraps.
"""

import sys
import sysconfig
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType

# The packages whose classes make up a model, and whose methods the fast paths stand in for.
_ALGORITHM_PACKAGES = ("sb3_ext", "stable_baselines3", "sb3_contrib")
# What those are built on. Torch calls sympy and typing_extensions while it runs.
_DEPENDENCIES = ("torch", "numpy", "gymnasium", "sympy", "typing_extensions")


class Origin(Enum):
    """Where a module comes from."""

    THIS_PACKAGE = auto()
    KNOWN_LIBRARY = auto()  # SB3, sb3-contrib, and what they are built on.
    STANDARD_LIBRARY = auto()
    OTHER_LIBRARY = auto()  # Any other installed package. We know nothing of it, so it counts as the user's code.
    PROJECT = auto()  # The user's own scripts and modules.


def origin_of(module_name: str) -> Origin:
    """Tell where the module of this name comes from."""
    package = module_name.partition(".")[0]
    if package == "sb3_ext":
        return Origin.THIS_PACKAGE
    if package in _ALGORITHM_PACKAGES or package in _DEPENDENCIES:
        return Origin.KNOWN_LIBRARY
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:  # The module is built into Python, belongs to a notebook, or was generated.
        return Origin.STANDARD_LIBRARY if package in sys.stdlib_module_names else Origin.PROJECT
    return _origin_of_file(str(file))


@cache
def _origin_of_file(file: str) -> Origin:
    path = Path(file)
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Origin.OTHER_LIBRARY
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return Origin.STANDARD_LIBRARY
    return Origin.PROJECT


def is_built_in(cls: type) -> bool:
    """Whether this package defines the class."""
    return origin_of(cls.__module__) is Origin.THIS_PACKAGE


def is_user_class(cls: type) -> bool:
    """Whether the class is from neither this package nor a library that it knows.

    That includes the standard library: a subclass that the user makes by calling ``type`` names ``abc`` as its module.
    """
    return origin_of(cls.__module__) not in (Origin.THIS_PACKAGE, Origin.KNOWN_LIBRARY)


def is_overridden(instance: object, *method_names: str) -> bool:
    """Whether the user has replaced any of these methods: in a subclass, on the instance, or by patching a class.

    A name that the instance does not have counts as not replaced.
    """
    cls: type = type(instance)
    attributes = instance.__dict__
    methods, class_overrides = _inspect_class(cls, method_names)
    # `predict` asks at every call. So the verdict on the class is cached, and only its methods are compared here.
    for name, method in methods:
        if name in attributes:
            return True
        if getattr(cls, name, None) != method:  # The class has been patched since.
            _inspect_class.cache_clear()
            _, class_overrides = _inspect_class(cls, method_names)
    return class_overrides


@lru_cache(maxsize=256)  # Bounded, since it keeps the classes alive.
def _inspect_class(cls: type, method_names: tuple[str, ...]) -> tuple[list[tuple[str, object]], bool]:
    """Return each name with the class's present method or None, and whether any of those methods is the user's."""
    methods = [(name, getattr(cls, name, None)) for name in method_names]
    for name, method in methods:
        if method is None:
            continue
        owner = next(parent for parent in cls.__mro__ if name in vars(parent))
        if is_user_class(owner) or not _is_original(method, owner):
            return methods, True
    return methods, False


def _is_original(method: object, owner: type) -> bool:
    """Whether a method of a library's class is the library's own, and not a patch."""
    function = getattr(method, "__func__", method)  # A class method is bound.
    if not isinstance(function, FunctionType):
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package in _ALGORITHM_PACKAGES or package == owner.__module__.partition(".")[0]
