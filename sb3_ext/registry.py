"""The table of algorithms, and questions about an algorithm's class.

``@register`` gives a class a ``Registration`` and enters it in ``ALGORITHMS``. From there, ``sb3_ext.load`` finds the
class that saved a file, the zoo gets its ``--algo`` names, ``auto`` its settings, and tuning its search space.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.settings import DECLARED, Setting, declared_in, registered_setting
from sb3_ext.utils.checks import Check, nearest
from sb3_ext.utils.user_code import is_built_in

Class = TypeVar("Class", bound=type[BaseAlgorithm])
# The values that tuning tries for a setting: a list of choices, or a pair for a range of floats on a log scale.
Candidates: TypeAlias = list[bool | float | str | None] | tuple[float, float]
# Constructor arguments, for each kind of grid that observations can hold.
# The entries under "byte_board" are laid over those under "board", if the board holds bytes.
GridPreset: TypeAlias = Literal["frames", "board", "byte_board"]
PresetsByGrid: TypeAlias = Mapping[GridPreset, Mapping[str, object]]


@dataclass(frozen=True)
class Registration:
    """What ``register`` was told about a class, merged with what the class inherits. It is ``cls.registration``.

    :param zoo_id: The name for the zoo's ``--algo``. A registered subclass does not inherit it.
    :param auto: The constructor arguments that the method ``auto`` starts from.
    :param auto_by_grid: What ``auto`` changes in those for frames, and for a board.
    :param search: The space that tuning searches.
    :param options: The groups in ``sb3_ext.settings`` whose settings the constructor takes as ``**options``.
    :param settings: The settings that the user's algorithm adds to the built-in ones.
    """

    zoo_id: str | None = None
    auto: Mapping[str, object] = field(default_factory=dict)
    auto_by_grid: PresetsByGrid = field(default_factory=dict)
    search: Mapping[str, Candidates] = field(default_factory=dict)
    options: tuple[type, ...] = ()
    settings: Mapping[str, Setting] = field(default_factory=dict)

    def extended(
        self,
        auto: Mapping[str, object],
        search: Mapping[str, Candidates | None],
        zoo_id: str | None = None,
        auto_by_grid: PresetsByGrid | None = None,
    ) -> "Registration":
        """Make a subclass's registration, with these entries on top. ``None`` in ``search`` removes an entry."""
        merged_search = {**self.search, **search}
        space = {name: candidates for name, candidates in merged_search.items() if candidates is not None}
        given = auto_by_grid or {}
        by_grid = {}
        for preset in get_args(GridPreset):
            # A subclass's more general presets override its parent's presets for this kind of grid.
            overridden = set(auto)
            if preset == "byte_board":
                overridden.update(given.get("board", {}))
            of_parent = self.auto_by_grid.get(preset, {})
            inherited = {name: value for name, value in of_parent.items() if name not in overridden}
            by_grid[preset] = {**inherited, **given.get(preset, {})}
        return replace(self, zoo_id=zoo_id, auto={**self.auto, **auto}, auto_by_grid=by_grid, search=space)


# The registered classes by class name, which is how a saved file names its algorithm.
ALGORITHMS: dict[str, Any] = {}


def register(
    zoo_id: str | None = None,
    *,
    auto: Mapping[str, object] | None = None,
    auto_by_grid: PresetsByGrid | None = None,
    search: Mapping[str, Candidates | None] | None = None,
    settings: Mapping[str, Check] | None = None,
) -> Callable[[Class], Class]:
    """Make a subclass of one of these algorithms an algorithm in its own right. Use it as a class decorator.

    Saved files and model cards then carry its name, and ``sb3_ext.load`` opens them once its module is imported.

    :param zoo_id: Its name for the zoo's ``--algo``, in lower case.
    :param auto: The arguments that the method ``auto`` sets differently from the parent class.
    :param auto_by_grid: Further such arguments, under ``"frames"`` or ``"board"``, for observations that hold one.
        For a board of bytes, those under ``"byte_board"`` override those under ``"board"``.
    :param search: What tuning searches differently from the parent class. For each setting, give a list of choices, a
        pair for a range on a log scale, or ``None`` to stop searching it.
    :param settings: The constructor's new keywords, each with a function that converts a value or raises a
        ``ValueError``, as in ``{"gap_weight": float}``. They are saved, can be assigned or overridden at ``load``, and
        reach the update rule in its ``settings``.
    """
    # The zoo's plots would miss the runs of an algorithm whose id has capitals.
    if zoo_id is not None and not (isinstance(zoo_id, str) and zoo_id.islower()):
        raise ValueError(f"`zoo_id` must be a name in lower case, not {zoo_id!r}. Write `@register()` for none.")

    def decorate(cls: Any) -> Any:
        if not hasattr(cls, "registration"):
            raise TypeError(f"{cls.__name__} must be a subclass of one of sb3_ext's algorithms, such as DQN or SAC")
        _check_names_are_free(cls, zoo_id)
        all_settings = {**cls.registration.settings, **_declare_settings(cls, settings or {})}
        registration = cls.registration.extended(auto or {}, search or {}, zoo_id, auto_by_grid)
        cls.registration = replace(registration, settings=all_settings)
        settings_of.cache_clear()  # The class may have been used before it was registered.
        ALGORITHMS[cls.__name__] = cls
        return cls

    return decorate


def _check_names_are_free(cls: type, zoo_id: str | None) -> None:
    """Raise if another algorithm has this class's name or ``zoo_id``."""
    for name, other in ALGORITHMS.items():
        has_same_name = name == cls.__name__
        if has_same_name and not is_built_in(other):  # A notebook may define the user's class again.
            continue
        if has_same_name or (zoo_id is not None and zoo_id == other.registration.zoo_id):
            raise ValueError(
                f"{cls.__name__} has the name or the `zoo_id` of {other.__module__}.{name}. Choose another."
            )


def _declare_settings(cls: type, checks: Mapping[str, Check]) -> dict[str, Setting]:
    """Turn ``register``'s argument ``settings`` into declarations."""
    if not checks:
        return {}
    unknown = sorted(set(checks) - option_names(cls))
    if unknown:
        raise ValueError(
            f"`settings` names `{unknown[0]}`, which the constructor of {cls.__name__} does not take. "
            "Add it there as a keyword argument."
        )
    built_in = settings_of(built_in_class(cls))
    return {name: registered_setting(check, inherited=built_in.get(name)) for name, check in checks.items()}


# ---- Questions about a class


def built_in_class(cls: type) -> Any:
    """Find the nearest class that this package defines: ``cls`` itself, or the one that the user's class extends."""
    return next(parent for parent in cls.__mro__ if is_built_in(parent))


def registered_class(cls: type) -> Any:
    """Find the algorithm that ``cls`` counts as: the nearest class that is either registered or built in."""
    return next(parent for parent in cls.__mro__ if "registration" in vars(parent) or is_built_in(parent))


def option_names(cls: Any) -> set[str]:
    """List the keywords that the class's constructor takes, including all that its ``**options`` pass on."""
    names = set(declared_in(*cls.registration.options))
    for parent in cls.__mro__:
        if parent is object or "__init__" not in vars(parent):
            continue
        constructor = vars(parent)["__init__"]
        if constructor.__module__.startswith("stable_baselines3."):  # Not all of SB3's arguments are passed on.
            continue
        for name, parameter in inspect.signature(constructor).parameters.items():
            if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                names.add(name)
    return names


@cache  # Every assignment to a model asks.
def settings_of(cls: type) -> Mapping[str, Setting]:
    """Give a class's settings by name: the built-in ones that its constructor takes, and those that it registered."""
    algorithm = registered_class(cls)
    options = option_names(algorithm)
    built_in = {name: setting for name, setting in DECLARED.items() if name in options}
    return {**built_in, **algorithm.registration.settings}


def setting_names(cls: type) -> tuple[str, ...]:
    """List the names of a class's settings."""
    return tuple(settings_of(cls))


def check_names(cls: type, names: Iterable[str], also: Iterable[str] = ()) -> None:
    """Raise a ``TypeError`` for a keyword that the constructor does not take, and suggest the nearest that it does.

    :param also: Further names to accept.
    """
    known = option_names(cls) | set(also)
    unknown = sorted(set(names) - known)
    if unknown:
        raise TypeError(f"{cls.__name__} has no argument `{unknown[0]}`.{nearest(unknown[0], known)}")


# ---- Questions about a model


def has_built_in_networks(model: BaseAlgorithm) -> bool:
    """Whether the policy is built without any class or object of the user's."""
    try:  # The encoder accepts only plain data, and the classes that it knows from SB3, torch and this package.
        Encoder().encode([model.policy_class, model.policy_kwargs])
    except NotData:
        return False
    return True


def discount_of(model: Any) -> float:
    """Give the model's ``gamma``, or the value that it has reached if it is a schedule."""
    return model._trainer.settings.discount
