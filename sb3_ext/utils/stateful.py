"""How a part gives and takes its state."""

from typing import ClassVar

from sb3_ext.utils.type_aliases import State


class Stateful:
    """A part whose state is saved, under the part's name."""

    state_names: ClassVar[tuple[str, ...]] = ()

    def get_state(self) -> State:
        """Plain data."""
        return {name: getattr(self, name) for name in self.state_names}

    def set_state(self, state: State) -> None:
        """An entry that is missing stays as it is."""
        vars(self).update({name: state[name] for name in self.state_names if name in state})
