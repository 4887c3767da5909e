"""All of a model that is neither a setting nor one of SB3's attributes."""

from typing import Any

from sb3_ext.settings import Settings
from sb3_ext.training.backend import Backend
from sb3_ext.training.behaviour import Behaviour
from sb3_ext.training.collector import Collector
from sb3_ext.training.conservatism import Conservatism
from sb3_ext.training.driver import Driver
from sb3_ext.training.generators import Generators
from sb3_ext.training.imitation import Imitation
from sb3_ext.training.normalizing import GymWatch, Intake
from sb3_ext.training.open_rollout import OpenRollout
from sb3_ext.training.scaling import Scaling
from sb3_ext.training.state import Stateful
from sb3_ext.training.units import UnitsWatch
from sb3_ext.training.update_log import ClippingWatch, UpdateLog
from sb3_ext.training.warm_up import WarmUp


class Parts:
    """Every model has those made here. An algorithm adds the others that it needs."""

    backend: Backend[Any]
    behaviour: Behaviour
    imitation: Imitation
    conservatism: Conservatism
    scaling: Scaling
    units_watch: UnitsWatch
    update_log: UpdateLog
    warm_up: WarmUp
    clipping: ClippingWatch
    open_rollout: OpenRollout
    env_spec: Any = None  # How the environment was made, if from an id.
    stand_in: Any = None  # What callbacks get for the environment, while a model learns without one.

    def __init__(self) -> None:
        self.settings, self.generators, self.driver = Settings(), Generators(), Driver()
        self.collector = Collector(self.settings)
        self.gym_watch, self.intake = GymWatch(), Intake()
        self.is_set_up = False

    def has_policy_from_logs(self) -> bool:
        return bool(self.imitation.pretrained_steps) or self.conservatism.has_learned

    def get_state(self) -> dict[str, dict[str, Any]]:
        return {name: part.get_state() for name, part in vars(self).items() if isinstance(part, Stateful)}

    def set_state(self, states: dict[str, dict[str, Any]]) -> None:
        for name in states.keys() & vars(self).keys():
            getattr(self, name).set_state(states[name])
