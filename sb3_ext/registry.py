"""The registered algorithms, and what the code on top of them may ask of a class or a model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.settings import DECLARED, Setting, declared_in, registered_setting
from sb3_ext.utils.checks import Check, nearest
from sb3_ext.utils.user_code import is_built_in

Class = TypeVar("Class", bound=type[BaseAlgorithm])
# A list is a choice. A pair is a range of floats, searched on a log scale.
Candidates: TypeAlias = list[bool | float | str | None] | tuple[float, float]


@dataclass(frozen=True)
class Registration:
    """A class's ``registration``. The fields are ``register``'s arguments, joined with those of its parent."""

    zoo_id: str | None = None
    auto: Mapping[str, object] = field(default_factory=dict)
    search: Mapping[str, Candidates] = field(default_factory=dict)
    options: tuple[type, ...] = ()  # The groups of `sb3_ext.settings` that the constructor takes as `**options`.
    settings: Mapping[str, Setting] = field(default_factory=dict)

    def extended(
        self, auto: Mapping[str, object], search: Mapping[str, Candidates | None], zoo_id: str | None = None
    ) -> "Registration":
        space = {name: values for name, values in {**self.search, **search}.items() if values is not None}
        return replace(self, zoo_id=zoo_id, auto={**self.auto, **auto}, search=space)


# By the names that files give them.
ALGORITHMS: dict[str, Any] = {}


def register(
    zoo_id: str | None = None,
    *,
    auto: Mapping[str, object] | None = None,
    search: Mapping[str, Candidates | None] | None = None,
    settings: Mapping[str, Check] | None = None,
) -> Callable[[Class], Class]:
    """A decorator that makes a subclass of one of these algorithms an algorithm in its own right.

    Files and model cards then carry its name, and ``sb3_ext.load`` opens them once its module is imported.

    :param zoo_id: Its name for the zoo's ``--algo``, in lower case.
    :param auto: What ``auto`` sets differently from the parent class.
    :param search: What tuning searches differently from the parent class: a list of choices, a pair for a range on a
        log scale, or ``None`` to leave a setting out.
    :param settings: The constructor's new keywords, each with a function that returns its clean value or raises a
        ``ValueError``. They are saved, can be assigned or overridden at load, and reach the rule in ``settings``.
    """
    if zoo_id is not None and not (isinstance(zoo_id, str) and zoo_id.islower()):  # Or the zoo's plots miss its runs.
        raise ValueError(f"`zoo_id` must be a name in lower case, not {zoo_id!r}. Write `@register()` for none.")

    def add(cls: Any) -> Any:
        if not hasattr(cls, "registration"):
            raise TypeError(f"{cls.__name__} must be a subclass of one of sb3_ext's algorithms")
        for name, other in ALGORITHMS.items():  # A notebook may define the same class again.
            is_rival = name == cls.__name__ or (zoo_id is not None and zoo_id == other.registration.zoo_id)
            if is_rival and (name != cls.__name__ or is_built_in(other)):
                raise ValueError(f"{cls.__name__} has the name or the `zoo_id` of {other.__module__}.{name}")
        for name in sorted({*(settings or {})} - option_names(cls)):
            raise ValueError(f"`settings` names `{name}`, which the constructor of {cls.__name__} does not")
        own_settings = dict(cls.registration.settings)
        built_in_settings = settings_of(built_in_class(cls)) if settings else {}
        for name, check in (settings or {}).items():
            own_settings[name] = registered_setting(check, inherited=built_in_settings.get(name))
        registration = cls.registration.extended(auto or {}, search or {}, zoo_id)
        cls.registration = replace(registration, settings=own_settings)
        settings_of.cache_clear()  # The class may have been used before it was registered.
        ALGORITHMS[cls.__name__] = cls
        return cls

    return add


def built_in_class(cls: type) -> Any:
    """This class, or for a user's the one of ours that it extends."""
    return next(filter(is_built_in, cls.__mro__))


def registered_class(cls: type) -> Any:
    """This class, or for a user's plain subclass the algorithm that it extends."""
    return next(parent for parent in cls.__mro__ if "registration" in vars(parent) or is_built_in(parent))


def option_names(cls: Any) -> set[str]:
    """The keywords that the constructor takes, through all its ``**options``."""
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__[:-1] if "__init__" in vars(parent)]
    own = [function for function in constructors if not function.__module__.startswith("stable_baselines3.")]
    parameters = (parameter for function in own for parameter in inspect.signature(function).parameters.values())
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}
    return named | declared_in(*cls.registration.options).keys()


@cache
def settings_of(cls: type) -> Mapping[str, Setting]:
    """A class's settings by name: the built-in ones that its constructor takes, and those that it registered."""
    algorithm = registered_class(cls)
    options = option_names(algorithm)
    built_in = {name: setting for name, setting in DECLARED.items() if name in options}
    return {**built_in, **algorithm.registration.settings}


def setting_names(cls: type) -> tuple[str, ...]:
    return tuple(settings_of(cls))


def check_names(cls: type, names: Iterable[str], also: Iterable[str] = ()) -> None:
    known = option_names(cls) | set(also)
    for name in sorted(set(names) - known):
        raise TypeError(f"{cls.__name__} has no argument `{name}`.{nearest(name, known)}")


def has_built_in_networks(model: BaseAlgorithm) -> bool:
    """Whether no class or object of the user's has a part in building the policy."""
    try:
        Encoder().encode([model.policy_class, model.policy_kwargs])
    except NotData:
        return False
    return True


def discount_of(model: Any) -> float:
    """The model's ``gamma``; of a schedule, the value that it has reached."""
    return model._trainer.settings.discount
