"""Categorical distributional Q-learning, and Rainbow on top of it."""

import warnings
from typing import Any

from sb3_ext._checks import checked
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.algorithms.off_policy import arguments
from sb3_ext.policies.discrete import QNetwork
from sb3_ext.policies.heads import CategoricalHead, Head

# The support is too narrow once this share of the targets' mass is clipped, averaged over about this many updates.
_TOO_MUCH_CLIPPED = 0.25
_CLIPPING_WINDOW = 100


class C51(DiscreteAlgorithm):
    """C51 (Bellemare et al. 2017): learns each action's probabilities over a fixed set of returns.

    ``args`` and ``options`` are those of :class:`DiscreteAlgorithm` and :class:`OffPolicy`.

    :param n_atoms: How many returns the support has.
    :param v_min: The lowest of them. The support must cover the discounted returns that matter.
    :param v_max: The highest of them.
    :param cvar_alpha: Choose actions by the mean of this worst share of the returns; 1 is the plain mean.
    """

    _head_options = ("cvar_alpha",)

    n_atoms: int
    v_min: float
    v_max: float
    cvar_alpha: float
    q_net: QNetwork
    q_net_target: QNetwork
    _clipped_mass = 0.0
    _warned_of_clipping = False

    def __init__(
        self,
        *args: Any,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        cvar_alpha: float = 1.0,
        **options: Any,
    ):
        super().__init__(*args, **arguments(locals()))

    def make_head(self) -> Head:
        if self.v_min >= self.v_max:
            raise ValueError(f"`v_min` must be below `v_max`, not {self.v_min:g} and {self.v_max:g}")
        return CategoricalHead(self.n_atoms, self.v_min, self.v_max)

    def _record_updates(self) -> dict[str, float]:
        means = super()._record_updates()
        if "clipped_mass" in means:
            gain = min(self._logged_steps / _CLIPPING_WINDOW, 1.0)
            self._clipped_mass += gain * (means["clipped_mass"] - self._clipped_mass)
        if self._clipped_mass > _TOO_MUCH_CLIPPED and not self._warned_of_clipping:
            self._warned_of_clipping = True
            warnings.warn(
                f"The support [{self.v_min:g}, {self.v_max:g}] is too narrow: {self._clipped_mass:.0%} of the targets' "
                "mass is clipped to its ends. Widen `v_min` and `v_max` to the range of the discounted return.",
                stacklevel=2,
            )
        return means


class Rainbow(C51):
    """Rainbow (Hessel et al. 2018): :class:`C51` with the options below on. With ``noisy``, epsilon defaults to 0.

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
        **options: Any,
    ):
        if checked("noisy", noisy):
            options = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0, **options}
        super().__init__(*args, **arguments(locals()))
