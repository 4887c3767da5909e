"""C51, which learns the probabilities of a fixed set of returns, and Rainbow, which adds five extensions to it.

This file has only the defaults and the head. ``discrete.py`` has the options, and ``sb3_ext.rules.q_learning`` the
update.
"""

from typing import Any

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.policies.discrete import QNetwork
from sb3_ext.policies.heads import CategoricalHead, Head
from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.settings import cleaned


@register("c51", search={"n_atoms": [21, 51, 101], "target": ["plain", "double"]})
class C51(DiscreteAlgorithm):
    """C51 (Bellemare et al. 2017): learns each action's probabilities over a fixed set of returns.

    ``args`` and ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_atoms: How many evenly spaced returns that set, the support, has.
    :param v_min: The lowest return in the support. Leave it out with ``auto_scale``, which chooses the support.
        Otherwise the support must cover the discounted returns: widen it if ``train/clipped_mass`` is above a few
        percent.
    :param v_max: The highest return in the support.
    :param cvar_alpha: Lower it to avoid risk. Actions are chosen by the mean of this worst share of their returns, such
        as the worst quarter for 0.25. With 1 that is the plain mean.
    """

    q_net: QNetwork
    q_net_target: QNetwork

    def __init__(
        self,
        *args: Any,
        n_atoms: int = 51,
        v_min: float = V_MIN,
        v_max: float = V_MAX,
        cvar_alpha: float = 1.0,
        auto_scale: bool | None = None,
        **options: object,
    ):
        super().__init__(*args, **arguments(locals()))

    def make_head(self) -> Head:
        """Create a head that learns a probability for each return in the support."""
        settings = self._trainer.settings
        if settings.n_atoms is None:
            raise ValueError("`n_atoms` must be a whole number, not None")
        return CategoricalHead(settings.n_atoms, settings.v_min, settings.v_max)


# Tuning leaves alone the switches that make it Rainbow.
@register(
    "rainbow",
    auto={
        "recency": 0.0,  # Its priorities choose what to replay.
        "double_q": True,  # Named here, so that the parent's presets for frames and boards do not turn it off.
    },
    search={
        "prioritized": None,
        "target": None,
        "dueling": None,
        "exploration": None,
        "exploration_fraction": None,
        "exploration_final_eps": None,
    },
)
class Rainbow(C51):
    """Rainbow (Hessel et al. 2018): ``C51`` with the options below on. With ``noisy``, epsilon defaults to 0.

    :param double_q: Double Q-learning: the online network chooses the target's next action.
    :param dueling: Learn a state's value once for all its actions, and an advantage for each action.
    :param noisy: Explore with learnt noise in the fully connected layers.
    :param prioritized: Sample a transition more often the larger its last error was.
    :param n_steps: How many rewards a target sums before it bootstraps.
    """

    def __init__(
        self,
        *args: Any,
        double_q: bool = True,
        dueling: str | bool | None = "avg",
        noisy: bool = True,
        prioritized: bool = True,
        n_steps: int = 3,
        **options: object,
    ):
        if cleaned("noisy", noisy):
            options = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0, **options}
        super().__init__(*args, **arguments(locals()))
