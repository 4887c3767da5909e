"""The registered algorithms, and what the code on top of them may ask of a class or a model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext._checks import Check, nearest
from sb3_ext._spaces import Observations, State
from sb3_ext.saving import gym_statistics, normalization
from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.settings import DECLARED, Setting, declared_in, registered_setting
from sb3_ext.training.base import BaseTrainer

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


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("sb3_ext.")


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


def normalization_of(model: Any) -> State | None:
    """All the statistics of the wrappers that a model was trained under, as a file holds them."""
    if isinstance(trainer := getattr(model, "_trainer", None), BaseTrainer):
        return trainer.statistics()
    if not hasattr(model, "get_vec_normalize_env"):
        return None
    return normalization.joined(model.get_vec_normalize_env(), gym_statistics.Statistics(model.get_env()).read())


def observation_statistics(model: object) -> State | None:
    """The state of a ``VecNormalize`` that turns raw observations into those that a model was trained on, whichever
    wrapper did that in training. None if they are the same.
    """
    return normalization.for_observations(normalization_of(model))


def normalizer_of(model: object) -> Callable[[Observations], Observations] | None:
    """What applies a model's ``observation_statistics``. Give its results to ``predict`` inside ``as_trained``."""
    wrapper = model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None
    if wrapper is not None and type(wrapper) is not VecNormalize:
        return wrapper.normalize_obs  # A subclass may have its own way.
    state = observation_statistics(model)
    return None if state is None else normalization.detached(state).normalize_obs
