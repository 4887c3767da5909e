"""Whether the fused path computes what torch would: when it starts, and still."""

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from sb3_ext.fused.heads import FUSED_HEADS
from sb3_ext.fused.mlp import layers_of
from sb3_ext.fused.network import mlps_of
from sb3_ext.learners.base import Trained
from sb3_ext.policies import continuous, discrete
from sb3_ext.policies.layers import NoisyLinear
from sb3_ext.policies.scale import Scale

_KNOWN_MODULES = {
    *(nn.Sequential, nn.Linear, NoisyLinear, nn.LayerNorm, nn.ReLU, nn.Tanh),
    *(nn.Flatten, nn.ModuleDict, FlattenExtractor, CombinedExtractor, Scale),
    *(discrete.DQNPolicy, discrete.DQNCnnPolicy, discrete.DQNMultiInputPolicy, discrete.QNetwork),
    *(discrete.QRDQNPolicy, discrete.QRDQNCnnPolicy, discrete.QRDQNMultiInputPolicy, discrete.QuantileNetwork),
    *(continuous.DDPGPolicy, continuous.DDPGCnnPolicy, continuous.DDPGMultiInputPolicy),
    *(continuous.NAFPolicy, continuous.NAFCnnPolicy, continuous.NAFMultiInputPolicy),
    *(continuous.Actor, continuous.Critic, continuous.QuadraticNetwork),
}
# Given only where nothing else is in the way.
NOT_ON_THE_CPU = "the weights are not on the CPU"
_MODULE_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OPTIMIZER_HOOKS = ("pre_hooks", "post_hooks")
_ADAM_VARIANTS = ("amsgrad", "maximize", "decoupled_weight_decay", "differentiable")


def _hook_tables(policy: nn.Module, trained: list[Trained]) -> list[dict]:
    return [
        *(getattr(module, f"_{name}") for module in policy.modules() for name in _MODULE_HOOKS),
        *(getattr(torch_module, f"_global_{name}") for name in _MODULE_HOOKS),
        *(getattr(optimizer, f"_optimizer_step_{name}") for *_, optimizer in trained for name in _OPTIMIZER_HOOKS),
        *(getattr(torch_optimizer, f"_global_optimizer_{name}") for name in _OPTIMIZER_HOOKS),
    ]


def obstacle(policy: nn.Module, trained: list[Trained], head: Any) -> str | None:
    """Why this policy, with these networks and their optimisers, needs the torch path; None if it does not."""
    if head is not None and type(head) not in FUSED_HEADS:
        return f"it has no kernels for the head {type(head).__name__}"
    for module in policy.modules():
        if type(module) not in _KNOWN_MODULES or "forward" in vars(module):
            return f"it has no kernels for the module {type(module).__name__}"
    if any(_hook_tables(policy, trained)):
        return "a module or an optimiser has hooks"
    for network, _, optimizer in trained:
        try:
            for mlp in mlps_of(network):
                layers_of(mlp)
        except ValueError as error:
            return str(error)
        if reason := _optimizer_obstacle(list(network.parameters()), optimizer):
            return reason
    if any(parameter.dtype != th.float32 for parameter in policy.parameters()):
        return "the weights are not float32"
    return None if all(parameter.is_cpu for parameter in policy.parameters()) else NOT_ON_THE_CPU


def _optimizer_obstacle(parameters: list[nn.Parameter], optimizer: th.optim.Optimizer) -> str | None:
    if type(optimizer) is not th.optim.Adam or "step" in vars(optimizer):
        return f"the optimiser ({type(optimizer).__name__}) is not a plain Adam"
    groups = optimizer.param_groups
    if len(groups) > 1 or list(map(id, groups[0]["params"])) != list(map(id, parameters)):
        return "the optimiser does not hold exactly the network's parameters, in one group"
    for name in _ADAM_VARIANTS:
        if groups[0].get(name):
            return f"Adam has `{name}` on"
    if not all(parameter.requires_grad for parameter in parameters):
        return "some parameters are frozen"
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters):
        return "a parameter has hooks"
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) > 1:
        return "the parameters have had different numbers of Adam steps"
    return None


class Watch:
    """Notices, in a few microseconds, that a policy or its optimisers are no longer as they were."""

    def __init__(self, policy: nn.Module, trained: list[Trained]):
        self.policy, self.trained = policy, trained
        self._modules = [module._modules for module in policy.modules() if module._modules]
        self._modules_then = [dict(table) for table in self._modules]
        self._parameters = [module._parameters for module in policy.modules() if module._parameters]
        self._weights = [parameter for network, *_ in trained for parameter in network.parameters()]
        self._attributes = [vars(module) for module in policy.modules()]
        self._hooks = _hook_tables(policy, trained)
        self._optimizers = [optimizer for *_, optimizer in trained]
        # Holding these keeps their addresses from being reused by their replacements.
        self._held = [([o.state, *o.state.values()], o.param_groups[0]) for o in self._optimizers]
        self._then = self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        return [
            th.get_num_threads(),  # The products are chosen for it.
            any(self._hooks),
            ["forward" in attributes for attributes in self._attributes],
            [(id(state), len(state)) for o in self._optimizers for state in o.state.values()],
            [p.data_ptr() for table in self._parameters for p in table.values() if p is not None],
            [p.requires_grad and not (p._backward_hooks or p._post_accumulate_grad_hooks) for p in self._weights],
            [
                (id(o.state), len(o.state), len(o.param_groups), id(o.param_groups[0]), "step" in vars(o))
                for o in self._optimizers
            ],
            [[*map(group.get, _ADAM_VARIANTS)] for _, group in self._held],
        ]

    def unchanged(self, policy: nn.Module, trained: list[Trained]) -> bool:
        return (
            policy is self.policy
            and trained == self.trained
            and self._modules == self._modules_then
            and self._fingerprint() == self._then
        )
