"""Classes that a file names. A name stands only for a subclass of an expected base that the program already has."""

import copyreg
import gc
import inspect
import pkgutil
import sys
import uuid
from contextlib import suppress
from weakref import WeakKeyDictionary

from sb3_ext.utils.user_code import Origin, is_user_class, origin_of

# For classes that their module does not hold, such as those made in a function: several may have one name.
_marks: WeakKeyDictionary[type, str] = WeakKeyDictionary()


class MissingClass(ValueError):
    """The program has no class for a name, or several."""


def _dotted(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_current(cls: type) -> bool:
    """Whether its name still leads to it. A notebook keeps earlier definitions alive."""
    holder: object = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(part)
    return holder is cls


def name_of(cls: type) -> str:
    return _dotted(cls) if _is_current(cls) else f"{_dotted(cls)}#{_marks.setdefault(cls, uuid.uuid4().hex[:8])}"


def _subclasses(base: type) -> set[type]:
    return {base}.union(*map(_subclasses, type.__subclasses__(base)))


def _has_moved(cls: type, name: str) -> bool:
    """A script's classes are in ``__main__`` only while that script is the program."""
    module, _, short = name.rpartition(f".{cls.__qualname__}")
    if name == cls.__name__:  # All that format 1 has of an algorithm's subclass.
        return is_user_class(cls)
    is_of_project = origin_of(cls.__module__) is Origin.PROJECT
    return not short and is_of_project and bool({module, cls.__module__} & {"__main__", "__mp_main__"})


def _candidates(name: str, mark: str, bases: tuple[type, ...]) -> list[type]:
    known = set().union(*map(_subclasses, bases))
    found = [cls for cls in known if _dotted(cls) == name] or [cls for cls in known if _has_moved(cls, name)]
    current = {_dotted(cls): cls for cls in found if _is_current(cls)}
    return [cls for cls in found if _marks.get(cls) == mark] or list({current.get(_dotted(c), c) for c in found})


def find(saved_name: str, *bases: type, may_import: bool = False) -> type:
    """Importing runs code, so ``may_import`` is for a trusted file."""
    name, _, mark = saved_name.partition("#")
    if may_import and not _candidates(name, mark, bases):
        with suppress(ImportError, AttributeError, ValueError):
            pkgutil.resolve_name(name.partition(".<locals>")[0])
    if len(_candidates(name, mark, bases)) > 1:
        gc.collect()  # A dropped class lives until then.
    found, kinds = _candidates(name, mark, bases), " or ".join(base.__name__ for base in bases)
    if len(found) > 1:
        raise MissingClass(
            f"it names the class `{name:.200}`, and this program has {len(found)} subclasses of {kinds} that it could "
            f"be (in {', '.join(sorted({cls.__module__ for cls in found}))}). Import or define only one"
        )
    if not found:
        raise MissingClass(
            f"it names the class `{name:.200}`, and this program has no such subclass of {kinds}. "
            "Import or define it first"
        )
    return found[0]


class Named:
    """Stands for a user's class or object where a file is only described."""

    def __init__(self, saved_name: str):
        self.name = saved_name.partition("#")[0]

    def __repr__(self) -> str:
        return self.name


def hides_code(cls: type, name: object) -> bool:
    """Whether an instance's attribute of this name would take the place of a method."""
    return not isinstance(name, str) or name.startswith("__") or inspect.isfunction(getattr(cls, name, None))


def state_of(instance: object) -> dict[str, object] | None:
    """The attributes that pickle would store, if they are all that it would store."""
    try:
        reduced: list[object] = [*instance.__reduce_ex__(4), None]
        make, arguments, state, *items = reduced
    except Exception:  # Its own way to say that it cannot be pickled.
        return None
    state = {} if state is None else state
    is_plain = make is copyreg.__newobj__ and arguments == (type(instance),) and not any(items)  # type: ignore[attr-defined]
    return state if is_plain and type(state) is dict and not any(hides_code(type(instance), n) for n in state) else None


def set_state(instance: object, state: dict[str, object]) -> None:
    if type(state) is not dict or any(hides_code(type(instance), name) for name in state):
        raise ValueError(f"it sets more than the attributes of a {type(instance).__name__}")
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)  # type: ignore[attr-defined]
    else:
        vars(instance).update(state)
