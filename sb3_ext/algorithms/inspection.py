"""What the code on top of the algorithms may ask of a class or a model, beyond its public members."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from sb3_ext._checks import nearest
from sb3_ext._spaces import Observations
from sb3_ext.saving import normalization
from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.settings import DECLARED, declared_in

# The public classes, by the names that files give them.
ALGORITHMS: dict[str, Any] = {}


def register(cls: Any) -> Any:
    ALGORITHMS[cls.__name__] = cls
    return cls


def built_in_class(cls: type) -> Any:
    """This class, or for a user's subclass the one of ours that it extends."""
    return next(parent for parent in cls.__mro__ if parent.__module__.startswith("sb3_ext."))


def option_names(cls: Any) -> set[str]:
    """The keywords that the constructor takes, through all its ``**options``."""
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__[:-1] if "__init__" in vars(parent)]
    own = [function for function in constructors if not function.__module__.startswith("stable_baselines3.")]
    parameters = (parameter for function in own for parameter in inspect.signature(function).parameters.values())
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}
    return named | declared_in(*cls._option_groups).keys()


@cache
def setting_names(cls: Any) -> tuple[str, ...]:
    options = option_names(built_in_class(cls))
    return tuple(name for name in DECLARED if name in options)


def check_names(cls: type, names: Iterable[str], also: Iterable[str] = ()) -> None:
    known = option_names(cls) | set(also)
    for name in sorted(set(names) - known):
        raise TypeError(f"{cls.__name__} has no argument `{name}`.{nearest(name, known)}")


def has_built_in_networks(model: Any) -> bool:
    """Whether no class or object of the user's has a part in building the policy."""
    try:
        Encoder().encode([model.policy_class, model.policy_kwargs])
    except NotData:
        return False
    return True


def discount_of(model: Any) -> float:
    """The model's ``gamma``; of a schedule, the value that it has reached."""
    return model._parts.settings.discount


def normalizer_of(model: Any) -> Callable[[Observations], Observations] | None:
    """What turns raw observations into those that a model was trained on, if they differ."""
    wrapper = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
    if wrapper is None and getattr(model, "_normalization", None) is not None:
        wrapper = normalization.detached(model._normalization)
    return None if wrapper is None else wrapper.normalize_obs
