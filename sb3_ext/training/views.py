"""SB3's attributes of a model, such as ``num_timesteps``, whose values live in the model's trainer.

Each is a property that forwards to the trainer, so users read, assign and delete it as in SB3. ``vars(model)`` lacks
them, so saving and loading go through ``attributes_of`` and ``set_attributes``.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TypeVar

Class = TypeVar("Class", bound=type)


class View(property):
    """A model's attribute that stands for ``model._trainer.<path>``. Deleting it sets the value to None."""

    def __init__(self, path: str):
        full_path = f"_trainer.{path}"
        holder_path, _, name = full_path.rpartition(".")
        holder = attrgetter(holder_path)

        def assign(model: object, value: object) -> None:
            setattr(holder(model), name, value)

        def delete(model: object) -> None:
            setattr(holder(model), name, None)

        # Callbacks read these attributes at every step, and `attrgetter` runs no Python code.
        super().__init__(attrgetter(full_path), assign, delete)
        self.holder = holder  # Gives the object that holds the value: the trainer, or one of its parts.
        self.name = name  # The value's name in that object.


def views(**paths: str) -> Callable[[Class], Class]:
    """Return a class decorator that adds a ``View`` for each keyword, whose value is the path in the trainer."""

    def add_views(cls: Class) -> Class:
        for name, path in paths.items():
            setattr(cls, name, View(path))
        return cls

    return add_views


def attributes_of(model: object) -> dict[str, object]:
    """Return ``vars(model)`` together with each view that has been assigned. No lazy value is built for this."""
    all_views = {}
    for cls in type(model).__mro__:
        all_views.update({name: view for name, view in vars(cls).items() if isinstance(view, View)})

    attributes = dict(vars(model))
    for name, view in all_views.items():
        try:
            held = vars(view.holder(model))
        except AttributeError:  # A model that is not set up has no policy.
            continue
        if view.name in held:
            attributes[name] = held[view.name]
    return attributes


def set_attributes(model: object, values: Mapping[str, object]) -> None:
    """Assign what ``attributes_of`` gave, without the checks of the model's own ``__setattr__``."""
    for name, value in values.items():
        if isinstance(getattr(type(model), name, None), View):
            object.__setattr__(model, name, value)
        else:
            vars(model)[name] = value
