"""The user's classes in a file: saved as names, and found again without importing anything.

A name is looked up only among the subclasses of the base that belongs in its place, and only among those that the
program has already defined. So a file can ask for the user's ``nets.MyExtractor`` as its ``features_extractor_class``,
but not for ``subprocess.Popen``, which the policy would then call with the file's arguments.

An object of such a class is saved as its attributes, by ``state_of``, and rebuilt by ``set_state``.
"""

import copyreg
import gc
import inspect
import pkgutil
import sys
import uuid
from contextlib import suppress
from weakref import WeakKeyDictionary

from sb3_ext.utils.user_code import Origin, is_user_class, origin_of

# A random mark for each saved class that cannot be reached by its name, such as one defined in a function. Several of
# those may share a name, and the mark tells them apart for as long as this process lives.
_marks: WeakKeyDictionary[type, str] = WeakKeyDictionary()
# What a script's module is called while it is the program, and in a child process of `multiprocessing`.
_SCRIPT_MODULES = ("__main__", "__mp_main__")


class MissingClass(ValueError):
    """The program has no class for a saved name, or several."""


class Named:
    """Stands for the user's class or object where a file is only described, and not loaded."""

    def __init__(self, saved_name: str):
        self.name = without_mark(saved_name)

    def __repr__(self) -> str:
        return self.name


# ---- Classes


def name_of(cls: type) -> str:
    """Return the name to save: ``module.Class``, followed by ``#`` and a mark if that does not lead to the class."""
    if _is_reachable(cls):
        return _dotted_name(cls)
    mark = _marks.setdefault(cls, uuid.uuid4().hex[:8])
    return f"{_dotted_name(cls)}#{mark}"


def without_mark(saved_name: str) -> str:
    """Return the ``module.Class`` part of a result of ``name_of``."""
    return saved_name.partition("#")[0]


def find(saved_name: str, *bases: type, may_import: bool = False) -> type:
    """Return the subclass of one of ``bases`` that a result of ``name_of`` stands for, or raise ``MissingClass``.

    :param may_import: Import the class's module if need be. That runs code, so it is only for a trusted file.
    """
    name, _, mark = saved_name.partition("#")
    if may_import and not _candidates(name, mark, bases):
        with suppress(ImportError, AttributeError, ValueError):
            pkgutil.resolve_name(name.partition(".<locals>")[0])
    if len(_candidates(name, mark, bases)) > 1:
        gc.collect()  # A class that the program has dropped is still listed as a subclass until then.

    found = _candidates(name, mark, bases)
    base_names = " or ".join(base.__name__ for base in bases)
    if len(found) > 1:
        modules = ", ".join(sorted({cls.__module__ for cls in found}))
        raise MissingClass(
            f"it names the class `{name:.200}`, and this program has {len(found)} subclasses of {base_names} that it "
            f"could be (in {modules}). Import or define only one"
        )
    if not found:
        raise MissingClass(
            f"it names the class `{name:.200}`, and this program has no such subclass of {base_names}. "
            "Import or define it first"
        )
    return found[0]


def _candidates(name: str, mark: str, bases: tuple[type, ...]) -> list[type]:
    """List the subclasses of ``bases`` that a name and its mark could stand for, keeping only the best matches."""
    known = {cls for base in bases for cls in _with_subclasses(base)}
    found = [cls for cls in known if _dotted_name(cls) == name]
    if not found:
        found = [cls for cls in known if _could_have_been_named(cls, name)]

    marked = [cls for cls in found if _marks.get(cls) == mark]
    if marked:
        return marked
    # A notebook keeps a class's earlier definitions alive. The one that the name now leads to replaces them.
    latest = {_dotted_name(cls): cls for cls in found if _is_reachable(cls)}
    return list({latest.get(_dotted_name(cls), cls) for cls in found})


def _could_have_been_named(cls: type, name: str) -> bool:
    """Whether ``name`` fits a class whose module was, or now is, the running script.

    The classes of ``train.py`` are in ``__main__`` while it is the program, and in ``train`` when another imports it.
    """
    if name == cls.__name__:  # Format 1 saved an algorithm's subclass without its module.
        return is_user_class(cls)
    saved_module, _, rest = name.rpartition(f".{cls.__qualname__}")
    if rest or origin_of(cls.__module__) is not Origin.PROJECT:
        return False
    return saved_module in _SCRIPT_MODULES or cls.__module__ in _SCRIPT_MODULES


def _dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_reachable(cls: type) -> bool:
    """Whether following the class's dotted name from its module leads to this very class."""
    holder: object = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(part)
    return holder is cls


def _with_subclasses(base: type) -> set[type]:
    """Return a class and its subclasses at every depth."""
    found = {base}
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        found |= _with_subclasses(subclass)
    return found


# ---- Objects


def state_of(instance: object) -> dict[str, object] | None:
    """Return the attributes that pickle would store of an object, or None if they would not suffice to rebuild it."""
    try:
        # The parts of `__reduce_ex__` after the second are optional, hence the padding.
        reduced: list[object] = [*instance.__reduce_ex__(4), None]
        constructor, arguments, state, *container_items = reduced
    except Exception:  # A class may raise anything to say that it cannot be pickled.
        return None
    if state is None:
        state = {}

    is_made_empty = constructor is copyreg.__newobj__ and arguments == (type(instance),)  # type: ignore[attr-defined]
    if not is_made_empty or any(container_items) or type(state) is not dict:
        return None
    if any(_hides_code(type(instance), name) for name in state):
        return None
    return state


def set_state(instance: object, state: dict[str, object]) -> None:
    """Give an empty object its attributes, as pickle would. Raise if one of them would replace a method."""
    if type(state) is not dict or any(_hides_code(type(instance), name) for name in state):
        raise ValueError(f"it sets more than the attributes of a {type(instance).__name__}")
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)  # type: ignore[attr-defined]
    else:
        vars(instance).update(state)


def _hides_code(cls: type, name: object) -> bool:
    """Whether an instance's attribute of this name would take the place of a method or a special attribute."""
    return not isinstance(name, str) or name.startswith("__") or inspect.isfunction(getattr(cls, name, None))
