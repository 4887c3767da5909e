"""The interface through which a part of a trainer hands over its state for saving, and takes it back."""

from typing import ClassVar

from sb3_ext.utils.type_aliases import State


class Stateful:
    """A part of a trainer whose state is saved with the model, so that a loaded run resumes exactly.

    List the attributes to save in ``state_names``, or override both methods. Then give the part a line in
    ``sb3_ext.saving.state_keys.PARTS``, which fixes its keys in files. Saving raises an error until that line is there.
    """

    state_names: ClassVar[tuple[str, ...]] = ()

    def get_state(self) -> State:
        """Return the state as plain data: numbers, text, arrays, and lists or dicts of those."""
        return {name: getattr(self, name) for name in self.state_names}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave. An attribute that an older file lacks keeps its present value."""
        for name in self.state_names:
            if name in state:
                setattr(self, name, state[name])
