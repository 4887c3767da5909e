"""SB3's attributes whose values a model's trainer holds. They are read, assigned, deleted and saved as any other."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import TypeVar

Class = TypeVar("Class", bound=type)


class View(property):
    def __init__(self, path: str):
        holder_path, _, name = f"_trainer.{path}".rpartition(".")
        holder = attrgetter(holder_path)
        super().__init__(
            attrgetter(f"_trainer.{path}"),  # Callbacks read these at every step, and this runs no Python.
            lambda model, value: setattr(holder(model), name, value),
            lambda model: setattr(holder(model), name, None),
        )
        self.holder, self.name = holder, name


def views(**paths: str) -> Callable[[Class], Class]:
    """Give a class these attributes, each with its path in the trainer."""

    def add(cls: Class) -> Class:
        for name, path in paths.items():
            setattr(cls, name, View(path))
        return cls

    return add


def attributes_of(model: object) -> dict[str, object]:
    """``vars(model)``, with the views that have a value."""
    found = {name: view for cls in type(model).__mro__ for name, view in vars(cls).items() if isinstance(view, View)}
    held: dict[str, dict[str, object]] = defaultdict(dict)
    for name, view in found.items():
        with suppress(AttributeError):  # A model that is not set up has no policy.
            held[name] = vars(view.holder(model))
    return vars(model) | {name: held[name][view.name] for name, view in found.items() if view.name in held[name]}


def set_attributes(model: object, values: Mapping[str, object]) -> None:
    """The inverse. Nothing is checked."""
    for name, value in values.items():
        if isinstance(getattr(type(model), name, None), View):
            object.__setattr__(model, name, value)
        else:
            vars(model)[name] = value
