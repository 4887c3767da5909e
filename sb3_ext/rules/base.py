"""The interface of an update rule, and what all rules share: running networks, gradient steps and target networks.

A rule has two kinds of method. Those on tensors, such as ``forward`` and the losses, are plain torch. Those on NumPy
arrays, such as ``update``, hand the first kind to the rule's ``engine``. The engine traces such a method once, and from
then on runs the recording, or runs the method on torch if it cannot.

Shapes: ``B`` samples, ``A`` discrete actions, ``K`` outputs of a head for each action, ``D`` entries of a continuous
action.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_parameters_by_name
from torch import nn

from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.observations import count_rows
from sb3_ext.fused.engine import Engine, Loss
from sb3_ext.fused.recording import Input
from sb3_ext.policies.heads import Head
from sb3_ext.policies.layers import count_noise, draw_noise, noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Observations, Random, Starts, Tensors
from sb3_ext.utils.user_code import is_overridden

# `predict` runs larger batches than this on torch. Each size needs its own recording, which they would not repay.
_MAX_FUSED_BATCH = 64
# The methods of a policy or a network through which SB3 chooses actions.
_PREDICT_METHODS = ("predict", "_predict", "obs_to_tensor")


class Trained(NamedTuple):
    """A network that a rule trains.

    :param online: The network.
    :param target: Its copy, which follows it slowly; or the network itself, if it has none.
    :param optimizer: The optimiser of the online network.
    """

    online: Any
    target: Any
    optimizer: th.optim.Optimizer


class Clock(NamedTuple):
    """How far training has got at an update.

    :param n_updates: The number of updates before this one.
    :param num_timesteps: The number of steps taken in the environments.
    :param pretraining: Whether the batch is from demonstrations alone.
    """

    n_updates: int
    num_timesteps: int
    pretraining: bool


class Update(NamedTuple):
    """What an update reports.

    :param logged: Scalars by name: ``loss``, ``mean_q`` and ``td_error`` at least.
    :param priorities: The samples' new priorities, ``(B,)``, if the loss gave any.
    """

    logged: dict[str, float]
    priorities: np.ndarray | None


class BaseRule(ABC):
    """The base of all update rules, on-policy and off-policy. It runs and trains a policy's networks.

    A method on tensors is traced once, and later calls run the recording. So whatever changes from call to call,
    including random numbers from NumPy, must reach the method as an array among its inputs.

    :param policy: The policy that holds the networks.
    :param head: What the value network's outputs mean, such as quantiles; or None if the rule needs no head.
    :param settings: The model's settings, which always hold the current values.
    :param report: Is called with the reason whenever an update has to run on torch.
    """

    # The names of the policy's trained networks: the acting one first, and the one that gives values last.
    network_names: ClassVar[tuple[str, ...]] = ()
    policy: Any
    head: Any

    def __init__(self, policy: BasePolicy, head: Head | None, settings: Settings, report: Callable[[str], None]):
        self.policy = policy
        self.head = head
        self.settings = settings
        self.engine = Engine(policy, settings, self, report)

    @abstractmethod
    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        """Take an update on a batch made up around ``observations``, to find out whether it can be fused."""

    def has_user_predict(self) -> bool:
        """Return whether the user has overridden a method through which SB3 chooses actions, such as ``_predict``."""
        policy = self.policy
        network = policy._modules[self.network_names[0]] if self.network_names else policy
        if is_overridden(policy, *_PREDICT_METHODS):
            return True
        return network is not policy and is_overridden(network, *_PREDICT_METHODS)

    def run_on(
        self, function: Callable[..., th.Tensor], observation: Observations, *inputs: Input
    ) -> tuple[np.ndarray, bool]:
        """Run ``function(observations, *inputs)`` on one observation or a batch, as ``predict`` takes them.

        :return: The result, always with a batch axis, and whether ``observation`` was a batch.
        """
        # An array that is no image needs none of SB3's conversions, which take longer than a small network does.
        shape = self.policy.observation_space.shape
        if type(observation) is np.ndarray and shape is not None and len(shape) < 3:
            observation = observation.copy()  # Torch refuses a reversed view, and a network may write to its input.
            if observation.shape == shape:
                return self.engine.run(function, observation[None], *inputs), False
            if observation.ndim > 0 and observation.shape[1:] == shape and 0 < len(observation) <= _MAX_FUSED_BATCH:
                return self.engine.run(function, observation, *inputs), True
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            self.policy.predict(observation)  # Raises SB3's own error for passing `(observation, info)`.
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        is_worth_tracing = 0 < count_rows(tensors) <= _MAX_FUSED_BATCH
        return self.engine.run(function, tensors, *inputs, may_fuse=is_worth_tracing), is_batch

    def inspect(self, function: Callable[..., th.Tensor | tuple[th.Tensor, ...]], *inputs: Input) -> Any:
        """Run ``function(*inputs)`` on torch, in evaluation mode, and return its tensors as new arrays.

        Any thread may call this, since it waits for an update that is under way.
        """
        with self.engine.lock:
            self.policy.set_training_mode(False)
            return self.engine.run(function, *inputs, may_fuse=False)

    def policy_predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Starts = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Call the policy's own ``predict``. That switches the networks' mode, so wait for any update to finish."""
        with self.engine.lock:
            return self.policy.predict(observation, state, episode_start, deterministic)


class Rule(BaseRule):
    """An off-policy update rule. Subclass this, and name it as an algorithm's ``rule_class``.

    A subclass sets ``network_names``, and defines ``forward``, ``q_values`` and ``update``. The trainer does the rest:
    exploring, sampling batches, and calling ``update_targets``.
    """

    is_stochastic: ClassVar[bool] = False  # Whether the policy itself draws its continuous actions.

    def __init__(self, policy: BasePolicy, head: Head | None, settings: Settings, report: Callable[[str], None]):
        super().__init__(policy, head, settings, report)
        # The random numbers that the acting network's noisy layers take in one pass.
        self._noise_size = count_noise(self.networks[0].online) if settings.noisy else 0

    @property
    def networks(self) -> list[Trained]:
        """The trained networks, in the order of ``network_names``.

        A network's target is the policy's ``<name>_target``. Its optimiser is the policy's, or else the network's own.
        """
        modules = self.policy._modules
        shared_optimizer = vars(self.policy).get("optimizer")
        networks = []
        for name in self.network_names:
            online = modules[name]
            target = modules.get(f"{name}_target", online)
            networks.append(Trained(online, target, shared_optimizer or online.optimizer))
        return networks

    @abstractmethod
    def forward(self, observations: Tensors) -> th.Tensor:
        """Return the discrete actions' scores ``(B, A)``, highest for the best; or actions ``(B, D)`` in [-1, 1]."""

    @abstractmethod
    def q_values(self, observations: Tensors, actions: th.Tensor | None = None) -> th.Tensor:
        """Return the values of all discrete actions ``(B, A)``, or ``(B,)`` for continuous ``actions`` in [-1, 1]."""

    @abstractmethod
    def update(self, batch: Batch[np.ndarray], clock: Clock, rng: np.random.Generator) -> Update:
        """Take one gradient step for each network that is due, by calls to ``descend``."""

    # ---- Updating

    def descend(
        self,
        loss: Callable[..., Loss],
        optimizer: th.optim.Optimizer,
        batch: Batch[np.ndarray],
        *inputs: Input,
        left_out: Callable[[], Collection[th.Tensor]] = tuple,
    ) -> Update:
        """Take one step of ``optimizer`` down ``loss(batch, *inputs)``, with the gradient clipped to ``max_grad_norm``.

        :param loss: Gets the batch and the inputs with tensors in place of their arrays.
        :param left_out: Returns those of the optimiser's parameters that this step must not change.
        """
        flat_loss = partial(_call_with_batch, loss, len(inputs))
        flat_inputs = inputs + batch.loss_fields()
        max_norm = self.settings.max_grad_norm
        return Update(*self.engine.descend(loss, flat_loss, flat_inputs, optimizer, max_norm, left_out))

    def try_update(self, observations: Observations, rng: np.random.Generator) -> None:
        """Take an update on ``observations`` with random actions, at a time when every network is due."""
        space = actions_for(self.policy.action_space)
        size = count_rows(observations)
        actions = space.for_networks(space.random(rng, size))
        ones = np.ones(size, np.float32)
        batch = Batch(observations, actions, rewards=ones, next_observations=observations, discounts=ones, weights=ones)
        self.update(batch, Clock(n_updates=self.settings.policy_delay - 1, num_timesteps=0, pretraining=True), rng)

    def update_targets(self) -> None:
        """Move each target network towards its online one by the share ``tau`` (Polyak averaging)."""
        self.engine.run(self._polyak_update)

    def _polyak_update(self) -> tuple[()]:
        # These map each target tensor to its source, so a module that two targets share is moved only once.
        weights: dict[th.Tensor, th.Tensor] = {}
        statistics: dict[th.Tensor, th.Tensor] = {}
        for online, target, _ in self.networks:
            weights.update(zip(target.parameters(), online.parameters(), strict=True))
            if any("running_" in name for name, _ in online.named_buffers()):
                target_statistics = get_parameters_by_name(target, ["running_"])
                online_statistics = get_parameters_by_name(online, ["running_"])
                statistics.update(zip(target_statistics, online_statistics, strict=True))

        # Batch normalisation's running statistics are copied whole, as in SB3.
        for sources, tau in ((weights, self.settings.tau), (statistics, 1)):
            for target, source in sources.items():
                if target.data_ptr() == source.data_ptr():  # The two networks share this tensor.
                    continue
                if tau == 1:
                    target.copy_(source)
                else:
                    target.lerp_(source, tau)
        return ()

    # ---- Acting

    def draw_noise(self, rng: Random) -> np.ndarray | None:
        """Draw the noise for one pass of the acting network or its target, or return None without noisy layers."""
        return draw_noise(self._noise_size, rng) if self._noise_size else None

    def outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, noise: np.ndarray | None = None
    ) -> np.ndarray:
        """Run ``forward`` on a batch of arrays.

        :param perturbation: Is added to the acting network's flattened parameters, for this call only.
        :param noise: A result of ``draw_noise``. It is used only without a perturbation.
        """
        return self.engine.run(self._outputs, observations, perturbation, noise)

    def outputs_for(self, observation: Observations, noise: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
        """Run ``forward`` on one observation or a batch, as ``predict`` takes them. Also say whether it was a batch."""
        return self.run_on(self._outputs, observation, None, noise)

    def _outputs(self, observations: Tensors, perturbation: th.Tensor | None, noise: th.Tensor | None) -> th.Tensor:
        network = getattr(self.policy, self.network_names[0])
        if perturbation is None:
            with noise_on(network, noise):
                return self.forward(observations)

        caller = _FunctionCaller(network)
        parameters = dict(caller.named_parameters())
        offsets = perturbation.split([parameter.numel() for parameter in parameters.values()])
        perturbed = {}
        for (name, parameter), offset in zip(parameters.items(), offsets, strict=True):
            perturbed[name] = parameter + offset.view(parameter.shape).to(parameter)
        return th.func.functional_call(caller, perturbed, (self.forward, observations))


def summary(loss: th.Tensor, values: th.Tensor, targets: th.Tensor) -> dict[str, th.Tensor]:
    """Return what every rule logs, from its scalar loss and the batch's values and targets, each ``(B,)``."""
    values = values.detach()
    return {"loss": loss.detach(), "mean_q": values.mean(), "td_error": (targets - values).abs().mean()}


def _call_with_batch(loss: Callable[..., Loss], n_inputs: int, *tensors: Input) -> Loss:
    """Call ``loss(batch, *inputs)``, given the flat list that the engine takes: the inputs, then the batch's fields."""
    return loss(Batch(*tensors[n_inputs:]), *tensors[:n_inputs])


class _FunctionCaller(nn.Module):
    """Lets ``functional_call`` swap a network's weights for the length of any function that uses the network."""

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[Tensors], th.Tensor], observations: Tensors) -> th.Tensor:
        return function(observations)
