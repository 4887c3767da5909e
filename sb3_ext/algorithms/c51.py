"""Categorical distributional Q-learning, and Rainbow on top of it."""

from typing import Any

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.policies.discrete import QNetwork
from sb3_ext.policies.heads import CategoricalHead, Head
from sb3_ext.policies.scale import V_MAX, V_MIN
from sb3_ext.registry import register
from sb3_ext.settings import cleaned


@register("c51", search={"n_atoms": [21, 51, 101], "target": ["plain", "double"]})
class C51(DiscreteAlgorithm):
    """C51 (Bellemare et al. 2017): learns each action's probabilities over a fixed set of returns.

    ``args`` and ``options`` are those of ``DiscreteAlgorithm`` and ``OffPolicy``.

    :param n_atoms: How many returns the support has.
    :param v_min: The lowest of them. The support must cover the discounted returns that matter; ``auto_scale``
        sees to that by itself.
    :param v_max: The highest of them.
    :param cvar_alpha: Choose actions by the mean of this worst share of the returns; 1 is the plain mean.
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
        settings = self._trainer.settings
        if settings.n_atoms is None:
            raise ValueError("`n_atoms` must be a whole number, not None")
        return CategoricalHead(settings.n_atoms, settings.v_min, settings.v_max)


# The switches that make it Rainbow stay on.
@register(
    "rainbow",
    search=dict.fromkeys(
        ["prioritized", "target", "dueling", "exploration", "exploration_fraction", "exploration_final_eps"]
    ),
)
class Rainbow(C51):
    """Rainbow (Hessel et al. 2018): ``C51`` with the options below on. With ``noisy``, epsilon defaults to 0.

    :param double_q: The online network chooses the target's next action.
    :param dueling: Split the output into value and advantages.
    :param noisy: Explore with noisy layers.
    :param prioritized: Replay transitions in proportion to their last error.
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
