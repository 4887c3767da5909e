"""NAF: Q-learning for continuous actions.

The advantage is quadratic in the action, so the best action is known in closed form and no actor is needed.
``sb3_ext.rules.naf`` has the update.
"""

from typing import ClassVar, NoReturn

from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.algorithms.base import arguments
from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.policies import continuous as policies
from sb3_ext.registry import register
from sb3_ext.rules.naf import NAFRule
from sb3_ext.schedules import ScheduleLike, linear
from sb3_ext.utils.checks import Keywords

# The most entries, D, that an action may have with a full covariance. That takes D (D + 1) / 2 outputs: 131,328 here.
_MAX_FULL_ACTIONS = 512


@register("naf", search={"covariance": ["full", "diag"]})
class NAF(ContinuousAlgorithm):
    """Normalized advantage functions (Gu et al. 2016): ``Q(s, a) = V(s) - 1/2 (a - mu(s))' P(s) (a - mu(s))``.

    One network gives V, mu and the lower-triangular L of ``P = L L'``. The logarithm of L's diagonal is clipped to
    [-8, 8] and its other entries to +/- e^8, so Q stays finite and never exceeds V.

    mu is squashed with tanh, and would often stick at a bound, where the slope of tanh vanishes. So, unlike in the
    paper, a gradient that leads back towards the middle uses a slope of at least some floor. A high floor lets noisy
    targets pull mu inwards, so the floor falls from 1 to 0.1 over the first 18,000 updates. From then on the gradient
    is exact unless mu is over 95% of the way to a bound.

    ``options`` are those of ``OffPolicy``.

    :param action_noise: SB3's Gaussian or Ornstein-Uhlenbeck noise, which is added to the actions while training.
    :param covariance: With ``"full"``, P couples the action's entries, of which there may be 512 at most. With
        ``"diag"`` it does not, which suits actions with many entries.
    :param action_noise_std: The standard deviation of Gaussian noise on actions that are scaled to [-1, 1] (schedule).
        Unless you set another way of exploring, it falls from 0.3 to 0.05.
    :param huber_delta: The TD error at which the loss turns from quadratic to linear, which limits the pull of rare
        large errors. ``None`` uses the squared error throughout.
    :param target_update_interval: The number of gradient steps between two updates of the target network.
    :param max_grad_norm: The gradient's norm is clipped to this; ``None`` does not clip it.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.NAFPolicy,
        "CnnPolicy": policies.NAFCnnPolicy,
        "MultiInputPolicy": policies.NAFMultiInputPolicy,
    }
    rule_class = NAFRule
    _default_noise_std = linear(0.3, 0.05)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = "linear(start=2e-3, end=2e-4)",
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: ScheduleLike = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        *,
        n_steps: int = 1,
        covariance: str = "full",
        action_noise_std: ScheduleLike | None = None,
        huber_delta: float | None = None,
        target_update_interval: int = 1,
        max_grad_norm: float | None = 10,
        auto_scale: bool | None = None,
        **options: object,
    ):
        super().__init__(**arguments(locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        settings = self._trainer.settings
        if settings.q_filter:
            raise ValueError("`q_filter` needs DDPG: NAF never rates another action above its own. Leave it out.")
        if settings.covariance == "full" and get_action_dim(self._trainer.actions.space) > _MAX_FULL_ACTIONS:
            raise ValueError(f"`covariance='full'` takes {_MAX_FULL_ACTIONS} action entries at most: use 'diag'")

    def learn_offline(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise a ``ValueError``: NAF cannot learn from logs alone."""
        raise ValueError(
            "NAF has no actor to keep close to the logged actions, so it cannot learn from logs alone: use TD3"
        )

    def _policy_options(self) -> Keywords:
        return {**super()._policy_options(), "covariance": self._trainer.settings.covariance}
