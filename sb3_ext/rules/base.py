"""What an update rule is, and what all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_parameters_by_name
from torch import nn

from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.observations import count
from sb3_ext.fused.engine import Engine, Loss
from sb3_ext.fused.recording import Input
from sb3_ext.policies.heads import Head
from sb3_ext.policies.layers import count_noise, draw_noise, noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Observations, Random, Starts, Tensors
from sb3_ext.utils.user_code import is_overridden

_LARGEST_REPLAYED = 64  # Each size of batch is recorded anew, which a large one given to `predict` would not repay.
_CHOOSING = ("predict", "_predict", "obs_to_tensor")


class Trained(NamedTuple):
    """A network that a rule trains.

    :param online: The network.
    :param target: Its copy, which follows it slowly; or the network itself, if it has none.
    :param optimizer: What steps it.
    """

    online: Any
    target: Any
    optimizer: th.optim.Optimizer


class Clock(NamedTuple):
    """Where training stands at an update.

    :param n_updates: The updates before this one.
    :param num_timesteps: The steps taken in the environment.
    :param pretraining: Whether the batch is from demonstrations alone.
    """

    n_updates: int
    num_timesteps: int
    pretraining: bool


class Update(NamedTuple):
    """What an update reports.

    :param logged: Scalars by name: ``loss``, ``mean_q`` and ``td_error`` at least.
    :param priorities: ``(B,)``, where the loss gave them.
    """

    logged: dict[str, float]
    priorities: np.ndarray | None


@lru_cache(maxsize=64)
def is_user_code(method: Callable) -> bool:
    return not method.__module__.startswith(("stable_baselines3.", "sb3_contrib.", "sb3_ext."))


def _on_batch(loss: Callable[..., Loss], n_inputs: int, *tensors: Input) -> Loss:
    return loss(Batch(*tensors[n_inputs:]), *tensors[:n_inputs])


class _Calling(nn.Module):
    """Lets ``functional_call`` swap a network's weights for the length of any function that uses the network."""

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[Tensors], th.Tensor], observations: Tensors) -> th.Tensor:
        return function(observations)


class Replayed(ABC):
    """Runs and trains a policy's networks.

    Methods on tensors are recorded once and replayed. So whatever changes from call to call, random numbers from
    NumPy among them, must reach them as an array among their inputs.

    :param policy: Has the networks.
    :param head: What the value network's outputs mean, if that can differ.
    :param settings: The model's settings, as they are at any time.
    :param report: Is told why an update runs on torch.
    """

    # The policy's trained networks: the acting one first, and the one that gives values last.
    network_names: ClassVar[tuple[str, ...]] = ()
    policy: Any
    head: Any

    def __init__(self, policy: BasePolicy, head: Head | None, settings: Settings, report: Callable[[str], None]):
        self.policy, self.head, self.settings = policy, head, settings
        self.engine = Engine(policy, settings, self, report)

    @abstractmethod
    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        """Take an update that is made up from a batch of observations, to see how it runs."""

    def chooses_itself(self) -> bool:
        """Whether the user has overridden a method that SB3 would choose actions through."""
        policy = self.policy
        network = policy._modules[self.network_names[0]] if self.network_names else policy
        return is_overridden(policy, *_CHOOSING) or (network is not policy and is_overridden(network, *_CHOOSING))

    def run_on(
        self, function: Callable[..., th.Tensor], observation: Observations, *inputs: Input
    ) -> tuple[np.ndarray, bool]:
        """For one observation or a batch, as ``predict`` takes them. Also says whether it was a batch."""
        if (
            type(observation) is np.ndarray
            and observation.shape == self.policy.observation_space.shape
            and observation.ndim < 3
        ):
            return self.engine.run(function, observation[None], *inputs), False
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            self.policy.predict(observation)  # For SB3's error about all that `reset` gave.
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        return self.engine.run(function, tensors, *inputs, replays=0 < count(tensors) <= _LARGEST_REPLAYED), is_batch

    def inspect(self, function: Callable[..., th.Tensor | tuple[th.Tensor, ...]], *inputs: Input) -> Any:
        """Run ``function(*inputs)`` on torch, in evaluation mode, and return its tensors as new arrays.

        Any thread may call this, since it waits for an update that is under way.
        """
        with self.engine.lock:
            self.policy.set_training_mode(False)
            return self.engine.run(function, *inputs, replays=False)

    def policy_predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Starts = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Call the policy's own ``predict``. It switches the networks' mode, so it must not run during an update."""
        with self.engine.lock:
            return self.policy.predict(observation, state, episode_start, deterministic)


class Rule(Replayed):
    """An off-policy update. Subclass this, and name it as an algorithm's ``rule_class``."""

    is_stochastic: ClassVar[bool] = False  # Whether the policy itself draws its continuous actions.

    def __init__(self, policy: BasePolicy, head: Head | None, settings: Settings, report: Callable[[str], None]):
        super().__init__(policy, head, settings, report)
        self._n_noises = count_noise(self.networks[0].online) if settings.noisy else 0

    @property
    def networks(self) -> list[Trained]:
        """Each has its own optimiser, or the policy's."""
        modules, shared = self.policy._modules, vars(self.policy).get("optimizer")
        pairs = [(modules[name], modules.get(f"{name}_target", modules[name])) for name in self.network_names]
        return [Trained(online, target, shared or online.optimizer) for online, target in pairs]

    @abstractmethod
    def forward(self, observations: Tensors) -> th.Tensor:
        """The discrete actions' scores, or continuous actions in [-1, 1]."""

    @abstractmethod
    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        """``(B, A)`` for discrete actions. ``(B,)`` for continuous ``actions``, which are in [-1, 1]."""

    @abstractmethod
    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """One gradient step for each network that is due, by calls to ``descend``."""

    def descend(
        self,
        loss: Callable[..., Loss],
        optimizer: th.optim.Optimizer,
        batch: Batch[np.ndarray],
        *inputs: Input,
        left_out: Callable[[], Collection[th.Tensor]] = tuple,
    ) -> Update:
        """Step down ``loss(batch, *inputs)``, which gets them as tensors. ``left_out`` gives parameters that stay."""
        on_tensors, limit = partial(_on_batch, loss, len(inputs)), self.settings.max_grad_norm
        return Update(*self.engine.descend(loss, on_tensors, inputs + batch.for_rules(), optimizer, limit, left_out))

    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        space, ones = actions_for(self.policy.action_space), np.ones(count(observations), np.float32)
        batch = Batch(observations, space.for_networks(space.random(rng, len(ones))), ones, observations, ones, ones)
        self.update(batch, Clock(self.settings.policy_delay - 1, 0, pretraining=True), rng)

    def draw_noise(self, rng: Random) -> np.ndarray | None:
        """For the noisy layers of the acting network, or of its target."""
        return draw_noise(self._n_noises, rng) if self._n_noises else None

    def outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, noise: np.ndarray | None = None
    ) -> np.ndarray:
        """``forward`` on arrays. ``perturbation`` is added to the weights, in their order."""
        return self.engine.run(self._outputs, observations, perturbation, noise)

    def outputs_for(self, observation: Observations, noise: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
        """``outputs`` for one observation or a batch, as ``predict`` takes them, and whether it was a batch."""
        return self.run_on(self._outputs, observation, None, noise)

    def _outputs(self, observations: Tensors, perturbation: th.Tensor | None, noise: th.Tensor | None) -> th.Tensor:
        network = getattr(self.policy, self.network_names[0])
        if perturbation is None:
            with noise_on(network, noise):
                return self.forward(observations)
        named = dict((caller := _Calling(network)).named_parameters())
        parts = perturbation.split([parameter.numel() for parameter in named.values()])
        weights = {name: p + part.view(p.shape).to(p) for (name, p), part in zip(named.items(), parts, strict=True)}
        return th.func.functional_call(caller, weights, (self.forward, observations))

    def update_targets(self) -> None:
        self.engine.run(self._average_targets)

    def _average_targets(self) -> tuple[()]:
        weights: dict[th.Tensor, th.Tensor] = {}
        statistics: dict[th.Tensor, th.Tensor] = {}
        for online, target, _ in self.networks:
            weights.update(zip(target.parameters(), online.parameters(), strict=True))
            if next(online.buffers(), None) is not None:
                statistics.update(
                    zip(*(get_parameters_by_name(m, ["running_"]) for m in (target, online)), strict=True)
                )
        # Once for a module that two targets share, and never for one that a target shares with its source.
        for sources, tau in ((weights, self.settings.tau), (statistics, 1)):
            for target, source in sources.items():
                if target.data_ptr() != source.data_ptr():
                    target.copy_(source) if tau == 1 else target.lerp_(source, tau)
        return ()


def summary(loss: th.Tensor, values: th.Tensor, targets: th.Tensor) -> dict[str, th.Tensor]:
    """What every rule logs."""
    values = values.detach()
    return {"loss": loss.detach(), "mean_q": values.mean(), "td_error": (targets - values).abs().mean()}
