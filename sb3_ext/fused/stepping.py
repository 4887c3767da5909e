"""Clipping gradients and taking an optimiser's step.

Adam, AdamW and RMSprop have kernels. These work on the optimiser's own state tensors, so torch can take the next step,
and ``state_dict`` is always up to date. Any other optimiser, or an unusual option, steps in torch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.optim import optimizer as torch_optimizer

from sb3_ext.fused.guards import Guard
from sb3_ext.fused.kernels import optimizers
from sb3_ext.fused.kernels.base import Kernel
from sb3_ext.fused.kernels.sequence import Argument, KernelSequence

ParamGroup = dict[str, Any]
# The kernels do not implement these options, so each must be off.
_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable", "centered", "momentum")
# The kernels treat a gradient below 1e-17 as 0, which would show beside a smaller `eps` than this.
_MIN_EPS = 1e-12
_MAX_SETTINGS = 6  # Adam has the most.


class _Method(NamedTuple):
    """An optimisation method that has a kernel.

    :param moment_names: The keys of its moments in the optimiser's state, in the order of the kernel's arguments.
    :param read_settings: Returns a parameter group's settings, in the order in which the kernel reads them.
    """

    kernel: Kernel
    moment_names: tuple[str, ...]
    read_settings: Callable[[ParamGroup], tuple[float, ...]]


def _adam_settings(group: ParamGroup) -> tuple[float, ...]:
    beta1, beta2 = group["betas"]
    return group["lr"], group["eps"], group["weight_decay"], beta1, beta2, group["decoupled_weight_decay"]


def _rmsprop_settings(group: ParamGroup) -> tuple[float, ...]:
    return group["lr"], group["eps"], group["weight_decay"], group["alpha"]


_ADAM = _Method(optimizers.adam, ("exp_avg", "exp_avg_sq"), _adam_settings)
_RMSPROP = _Method(optimizers.rmsprop, ("square_avg",), _rmsprop_settings)
_METHODS: dict[type, _Method] = {th.optim.Adam: _ADAM, th.optim.AdamW: _ADAM, th.optim.RMSprop: _RMSPROP}


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    """List the parameters of all an optimiser's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step_in_torch(optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor], max_norm: float | None) -> None:
    """Clip the gradients, which are given by parameter, and call the optimiser's own ``step``."""
    for parameter in parameters_of(optimizer):
        parameter.grad = grads.get(parameter)
    if max_norm is not None:
        th.nn.utils.clip_grad_norm_(list(grads), max_norm)
    optimizer.step()


def use_torchs_fused_adam(optimizer: th.optim.Optimizer) -> None:
    """Switch Adam to torch's own ``fused=True`` where that works, unless the user has chosen an implementation."""
    if _METHODS.get(type(optimizer)) is not _ADAM:
        return
    if optimizer.defaults.get("fused") is not None or optimizer.defaults.get("foreach") is not None:
        return
    for group in optimizer.param_groups:
        parameters = group["params"]
        is_supported = all(weight.device.type in ("cpu", "cuda") and weight.is_contiguous() for weight in parameters)
        if not is_supported or group["differentiable"]:
            group["fused"] = None  # A loaded group may come from a device on which it was on.
            continue
        group["fused"] = True
        for parameter in parameters:  # That implementation wants the step counts on the parameters' device.
            state = optimizer.state.get(parameter)
            if state:
                state["step"] = state["step"].to(parameter.device)


class OptimizerStep:
    """An optimiser's step, prepared for gradients that always arrive in the same tensors.

    It is valid while ``guard`` holds and ``state`` is the optimiser's. Settings such as the learning rate may change.

    :param optimizer: The optimiser.
    :param grads: The tensors that hold the gradients, by parameter.
    """

    def __init__(self, optimizer: th.optim.Optimizer, grads: dict[th.Tensor, th.Tensor]):
        self.state = optimizer.state  # `load_state_dict` replaces it.
        self._optimizer = optimizer
        self._grads = grads
        # One parameter stands for all, in the test of whether `.grad` still points to these gradients.
        self._first_parameter = next(iter(grads), None)
        self._first_grad = next(iter(grads.values()), None)
        self._method = _METHODS.get(type(optimizer))

        # The kernels read the largest norm and each group's settings from these arrays.
        self._max_norm = np.zeros(1)
        self._groups = list(optimizer.param_groups)
        self._settings_arrays = [np.zeros(_MAX_SETTINGS) for _ in self._groups]
        self._written_settings: list[tuple[float, ...]] = []

        self._kernels: KernelSequence | None = None
        if self._method is not None and self._fits_kernel(self._method):
            self._kernels = self._build_kernels(self._method)
        self.guard = self._build_guard()

    def _fits_kernel(self, method: _Method) -> bool:
        """Whether the kernel would do exactly what the optimiser's ``step`` does."""
        optimizer = self._optimizer
        if _has_hooks(optimizer) or "step" in vars(optimizer):
            return False
        for group in optimizer.param_groups:
            if group["eps"] < _MIN_EPS or any(group.get(name) for name in _UNSUPPORTED_OPTIONS):
                return False
        for parameter, grad in self._grads.items():
            if not _is_plain(parameter, parameter.shape) or not _is_plain(grad, parameter.shape):
                return False
            state = optimizer.state.get(parameter)
            if not state:
                continue
            # A loaded state may be that of another network, since torch does not check its shapes.
            if not all(_is_plain(state.get(name), parameter.shape) for name in method.moment_names):
                return False
            if not _is_plain(state.get("step"), ()):
                return False
        return True

    def _build_kernels(self, method: _Method) -> KernelSequence:
        """Write one instruction for clipping, and one for each parameter. Create any state that is still missing."""
        clip_arguments: list[Argument] = [th.from_numpy(self._max_norm), len(self._grads)]
        for grad in self._grads.values():
            clip_arguments += [grad, grad.numel()]
        instructions = [(optimizers.clip_grad_norm, clip_arguments)]

        for group, settings_array in zip(self._groups, self._settings_arrays, strict=True):
            settings = th.from_numpy(settings_array)
            for parameter in group["params"]:
                if parameter not in self._grads:
                    continue
                state = self._optimizer.state[parameter]
                if not state:
                    state["step"] = th.zeros((), dtype=th.float32)
                    state.update({name: th.zeros_like(parameter) for name in method.moment_names})
                moments = [state[name] for name in method.moment_names]
                arguments = [parameter, self._grads[parameter], parameter.numel(), settings, state["step"], *moments]
                instructions.append((method.kernel, arguments))
        return KernelSequence(instructions)

    def _build_guard(self) -> Guard:
        """Guard what decided between the kernel and torch, and the state tensors that the kernel writes."""
        optimizer = self._optimizer
        guard = Guard(partial(_has_hooks, optimizer))
        guard.expect_entries(vars(optimizer), ["state", "param_groups"])  # A scheduler adds an attribute, `step`.
        for group in optimizer.param_groups:
            for name in group.keys() & _UNSUPPORTED_OPTIONS:
                guard.expect_entry(group, name)
        if self._kernels is not None:
            # The states are compared by position, since hashing a tensor is slow.
            guard.expect_result(lambda: list(map(id, optimizer.state.values())))
            for parameter in self._grads:
                guard.expect_entries(optimizer.state[parameter])
        guard.seal()
        return guard

    def take(self, max_norm: float | None) -> None:
        """Clip the gradients to ``max_norm``, unless that is None, and update the parameters."""
        if self._kernels is None or self._method is None:
            step_in_torch(self._optimizer, self._grads, max_norm)
            return

        # The kernels do not need `.grad`, but a callback may look at it. If one is still ours, all are taken to be.
        if self._first_parameter is not None and self._first_parameter.grad is not self._first_grad:
            for parameter in parameters_of(self._optimizer):
                parameter.grad = self._grads.get(parameter)

        settings = [*map(self._method.read_settings, self._groups)]
        if settings != self._written_settings:
            for array, values in zip(self._settings_arrays, settings, strict=True):
                array[: len(values)] = values
            # As floats, since a learning rate may be a tensor that changes in place.
            self._written_settings = [tuple(map(float, values)) for values in settings]
        self._max_norm[0] = math.inf if max_norm is None else max_norm
        self._kernels.run()


def _has_hooks(optimizer: th.optim.Optimizer) -> bool:
    """Whether torch would call a hook around this optimiser's step."""
    return any(
        getattr(optimizer, f"_optimizer_step_{kind}") or getattr(torch_optimizer, f"_global_optimizer_{kind}")
        for kind in ("pre_hooks", "post_hooks")
    )


def _is_plain(tensor: object, shape: tuple[int, ...]) -> bool:
    """Whether this is a contiguous float32 tensor of that shape on the CPU, as a kernel needs."""
    if not isinstance(tensor, th.Tensor) or tensor.shape != shape:
        return False
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()
