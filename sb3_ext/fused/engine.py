"""The way into the fused backend. An ``Engine`` calls functions of tensors on NumPy arrays, as fast as it safely can.

``Engine.run`` is for inference, and ``Engine.descend`` takes a gradient step. A call goes one of three ways:

1. The function's latest recording fits the inputs and its guard holds, so it runs. This is the usual, fast case.
2. Another recording is found in the function's cache, or a new one is made, and that runs.
3. There is an obstacle, so the function runs on torch.

The results are the same each way, up to rounding.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BaseModel

from sb3_ext.fused import stepping
from sb3_ext.fused.cache import MAX_BYTES_FOR_A_LOSS, MAX_BYTES_FOR_INFERENCE, RecordingCache
from sb3_ext.fused.guards import NOT_ON_THE_CPU
from sb3_ext.fused.identity import captured_by, code_of
from sb3_ext.fused.recording import (
    HAS_SIDE_EFFECTS,
    Function,
    Input,
    Recording,
    Result,
    call_on_torch,
    without_half_precision,
)
from sb3_ext.fused.tracing import is_tracing

# Tracing takes tens of milliseconds, so a recording that is out of date within this many calls counts as a failure.
_MIN_USEFUL_CALLS = 50
# After more failures in a row than this, the function runs on torch, with exponential back-off before each new try.
_MAX_EARLY_FAILURES = 4

_AUTOCAST_IS_ON = "autocast is on"
_TOO_MANY_VARIANTS = "the shapes of the inputs, or the values in the loss's closure, vary too much"
_KEEPS_CHANGING = "a Python value that the code reads keeps changing"


class Loss(NamedTuple):
    """What a loss function returns to ``descend``.

    :param value: The scalar to minimise.
    :param logged: Scalars to report, by name.
    :param per_sample: Anything else that is wanted afterwards, such as priorities.
    """

    value: th.Tensor
    logged: dict[str, th.Tensor]
    per_sample: th.Tensor | None = None


class LossLabels(NamedTuple):
    """Says what the tensors of a loss's ``Result`` are: the logged values in one vector, any ``per_sample``, and then
    the gradients of ``parameters``.
    """

    logged_names: list[str]
    has_per_sample: bool
    parameters: list[th.Tensor]

    def gradients(self, tensors: list[th.Tensor]) -> dict[th.Tensor, th.Tensor]:
        """Pick out the gradients, by parameter."""
        first = len(tensors) - len(self.parameters)
        return dict(zip(self.parameters, tensors[first:], strict=True))


class BackendSetting(Protocol):
    """What the engine needs of a model's settings."""

    backend: str  # "auto", "fused" or "torch".


class Engine:
    """Runs and trains one network, and keeps the recordings of the functions that use it.

    :param root: The network. It is put in evaluation mode for ``run``, and in training mode for ``descend``.
    :param settings: The model's settings. The functions may read any of their attributes.
    :param owner: The object whose methods the functions mostly are. They may read any of its attributes too.
    :param report: Is called with the obstacle when a loss runs on torch, unless the user asked for that.
    """

    def __init__(self, root: BaseModel, settings: BackendSetting, owner: object, report: Callable[[str], None]):
        # The caller may turn this off after `check`, for as long as it knows that none of the user's code can run.
        self.checks_guards = True
        # In a trial, every call is traced to look for obstacles, and no program is built.
        self.is_trial = False
        self.recordings: dict[Hashable, RecordingCache] = {}  # By function.
        self.lock = threading.RLock()  # Recordings hold their intermediate values, and threads may share a model.
        self._root = root
        self._settings = settings
        self._owner = owner
        self._report = report
        self._distributions = _distributions_in(root)
        self._n_threads = th.get_num_threads()

    def run(
        self, function: Callable[..., th.Tensor | tuple[th.Tensor, ...]], *inputs: Input, may_fuse: bool = True
    ) -> Any:
        """Call ``function(*inputs)`` without gradients. Return a new array for a tensor, or a list of them for a tuple.

        :param may_fuse: False keeps this call on torch, which suits a shape that will not come again.
        """
        with self.lock:
            key, captured = self._identify(function)
            outcome: Recording | Result | None = None
            if may_fuse:
                outcome = self._run_latest(key, captured, inputs, None)
            if outcome is None:
                outcome = self._call(key, captured, function, inputs, None, may_fuse)

            returned_tuple = outcome.labels
            if isinstance(outcome, Recording):
                if returned_tuple:
                    return [array.copy() for array in outcome.outputs]
                return outcome.outputs[0].copy()
            arrays = [tensor.numpy(force=True).copy() for tensor in outcome.tensors]
            return arrays if returned_tuple else arrays[0]

    def descend(
        self,
        origin: Callable[..., Loss],
        function: Callable[..., Loss],
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer,
        max_norm: float | None = None,
        left_out: Callable[[], Collection[th.Tensor]] = tuple,
        skips_step: Callable[[dict[str, Any]], bool] | None = None,
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        """Take one gradient step on a loss, and return its ``logged`` values and its ``per_sample``.

        The logged values are floats. Off the CPU they stay tensors, since reading them would wait for the device.

        :param origin: The loss as its author wrote it, by which its recordings are found.
        :param function: What is called on the inputs: ``origin``, or a wrapper that only arranges its arguments.
        :param inputs: The function's arguments. It gets each array as a tensor.
        :param optimizer: Only its parameters get gradients.
        :param max_norm: The norm to which the gradients are clipped, or None.
        :param left_out: Returns those of the optimiser's parameters that this step must not change.
        :param skips_step: Is called with the logged values, once the loss and its gradients are computed. If it returns
            True, the optimiser does not step. It is never traced, so it may read and change any Python value.
        """
        with self.lock:
            key, captured = self._identify(origin)
            if left_out is not tuple:
                left_out_key, left_out_captured = self._identify(left_out)
                key = (key, left_out_key)
                captured = (*captured, *left_out_captured)

            outcome: Recording | Result | None = self._run_latest(key, captured, inputs, optimizer)
            if outcome is None:
                with_gradients = partial(_loss_with_gradients, function, optimizer, left_out)
                outcome = self._call(key, captured, with_gradients, inputs, optimizer, True)
            if not isinstance(outcome, Recording):
                return _step_after_torch(outcome, optimizer, max_norm, skips_step)

            labels: LossLabels = outcome.labels
            logged = dict(zip(labels.logged_names, outcome.outputs[0].tolist()))  # noqa: B905  `strict` is slower.
            per_sample = outcome.outputs[1].copy() if labels.has_per_sample else None
            if skips_step is not None and skips_step(logged):
                return logged, per_sample

            step = outcome.optimizer_step
            if step is None or step.state is not optimizer.state or (self.checks_guards and not step.guard.holds()):
                assert outcome.program is not None
                step = stepping.OptimizerStep(optimizer, labels.gradients(outcome.program.outputs))
                outcome.optimizer_step = step
            step.take(max_norm)
            return logged, per_sample

    def check(self) -> None:
        """Check every guard now, and drop what is out of date. Call this before turning the checks at each call off."""
        with self.lock:
            # The choice between a kernel and torch depends on the number of threads.
            if not self._may_use_recordings() or self._n_threads != th.get_num_threads():
                self.recordings.clear()
            self._n_threads = th.get_num_threads()
            self._distributions = _distributions_in(self._root)
            for cache in self.recordings.values():
                cache.drop_outdated()
                for recording in cache:
                    if recording.optimizer_step is not None and not recording.optimizer_step.guard.holds():
                        recording.optimizer_step = None

    def obstacles(self) -> list[str | None]:
        """List, for each current recording of a loss, why it runs on torch, or None if it is fused."""
        if th.is_autocast_enabled("cpu"):
            return [_AUTOCAST_IS_ON]
        obstacles: list[str | None] = []
        with self.lock:
            for cache in self.recordings.values():
                losses = [recording for recording in cache if recording.optimizer is not None]
                obstacles += [recording.obstacle for recording in losses if self.is_trial or recording.is_current()]
                if losses and cache.n_misses:
                    obstacles.append(_TOO_MANY_VARIANTS)
        return obstacles

    def _may_use_recordings(self) -> bool:
        # A function that is called during tracing becomes a part of that trace.
        return not (self._settings.backend == "torch" or th.is_autocast_enabled("cpu") or is_tracing())

    def _identify(self, function: Callable[..., object]) -> tuple[Hashable, Sequence[object]]:
        """Return the key of a function's recordings, and the values that it has captured."""
        if type(function) is MethodType and function.__self__ is self._owner:  # The usual case, which must be quick.
            return function.__func__, ()
        return code_of(function), captured_by(function)

    def _run_latest(
        self, key: Hashable, captured: Sequence[object], inputs: Sequence[Input], optimizer: th.optim.Optimizer | None
    ) -> Recording | None:
        """Run the function's latest recording and return it, or return None if that does not serve this call."""
        cache = self.recordings.get(key)
        if cache is None or not cache.recordings:
            return None
        latest = cache.recordings[0]
        if latest.steps is None or latest.optimizer is not optimizer or not latest.load(inputs, captured):
            return None
        guard = latest.guard if self.checks_guards else latest.user_guard
        if guard is not None and not guard.holds():
            return None
        for step in latest.steps:
            step()
        if self._distributions:
            self._clear_distributions()
        latest.n_uses += 1
        return latest

    def _clear_distributions(self) -> None:
        """Empty SB3's action distributions. A recording does not set their parameters, so those would be stale."""
        for distribution in self._distributions:
            distribution.distribution = None

    def _call(
        self,
        key: Hashable,
        captured: Sequence[object],
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        may_fuse: bool,
    ) -> Recording | Result:
        """Make a call that the latest recording does not serve. Return the recording that ran, or torch's result."""
        trains = optimizer is not None
        device = self._root.device
        is_on_the_cpu = device.type == "cpu"
        if may_fuse:
            self._clear_distributions()
        if not is_on_the_cpu:
            self.recordings.clear()  # Any that exist are from before the weights were moved.

        if may_fuse and is_on_the_cpu and self._may_use_recordings():
            outcome = self._call_through_cache(key, captured, function, inputs, optimizer)
            if outcome is not None:
                return outcome
        elif trains and self._settings.backend != "torch" and not is_tracing():
            self._report(_AUTOCAST_IS_ON if is_on_the_cpu else NOT_ON_THE_CPU)

        if trains or self._root.training:
            self._root.set_training_mode(trains)
        return call_on_torch(function, inputs, device, trains)

    def _call_through_cache(
        self,
        key: Hashable,
        captured: Sequence[object],
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
    ) -> Recording | Result | None:
        """Find or make the recording for a call, and run it.

        :return: The recording, if it ran. The traced call's result, if tracing met an obstacle. None if the call must
            still be made on torch.
        """
        trains = optimizer is not None
        if key not in self.recordings:
            self.recordings[key] = RecordingCache(MAX_BYTES_FOR_A_LOSS if trains else MAX_BYTES_FOR_INFERENCE)
        cache = self.recordings[key]

        recording = cache.pop_matching(inputs, captured)
        if recording is None and not cache.admit(always=trains and self._settings.backend == "fused"):
            if trains:
                self._report(_TOO_MANY_VARIANTS)
            return None

        traced_result = None
        if recording is not None and recording.back_off > 0:
            recording.back_off -= 1
        else:
            is_usable = recording is not None and recording.optimizer is optimizer and not self.is_trial
            if recording is None or not is_usable or not recording.guard.holds():
                recording, traced_result = self._record(function, captured, inputs, optimizer, outdated=recording)
            if traced_result is None:
                recording.n_uses += 1
        cache.put_first(recording)
        if recording.steps is None:
            return traced_result

        recording.load(inputs, captured)  # The traced call may have written into its inputs.
        for step in recording.steps:
            step()
        self._clear_distributions()
        return recording

    def _record(
        self,
        function: Function,
        captured: Sequence[object],
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        outdated: Recording | None,
    ) -> tuple[Recording, Result | None]:
        """Make a recording in place of ``outdated``, if any. Also return what ``Recording.record`` returned."""
        self._distributions = _distributions_in(self._root)
        recording = Recording(inputs, captured, optimizer, self._root, self._settings, self._owner)
        recording.guard.expect_result(partial(th.is_autocast_enabled, "cpu"))
        recording.guard.expect_result(th.get_default_dtype)
        recording.guard.expect_entry(vars(self._settings), "backend")

        if outdated is not None and outdated.n_uses < _MIN_USEFUL_CALLS:
            recording.n_early_failures = outdated.n_early_failures + 1
        n_excess_failures = recording.n_early_failures - _MAX_EARLY_FAILURES
        backs_off = n_excess_failures > 0 and self._settings.backend != "fused"
        if backs_off and outdated is not None and outdated.steps is not None:
            recording.obstacle = _KEEPS_CHANGING
            recording.guard.expire()

        traced_result = recording.record(function, compiles=not self.is_trial)

        if recording.obstacle is not None:
            if backs_off:
                recording.back_off = _MIN_USEFUL_CALLS * 2**n_excess_failures
            may_have_filled_a_cache = recording.obstacle == HAS_SIDE_EFFECTS and outdated is None
            if optimizer is not None and not may_have_filled_a_cache:
                self._report(recording.obstacle)
        return recording, traced_result


def _distributions_in(root: BaseModel) -> list[Any]:
    """Find SB3's action distributions among the attributes of a network's modules."""
    return [value for module in root.modules() for value in vars(module).values() if isinstance(value, Distribution)]


def _loss_with_gradients(
    function: Callable[..., Loss],
    optimizer: th.optim.Optimizer,
    left_out: Callable[[], Collection[th.Tensor]],
    *inputs: Input,
) -> Result:
    """Compute a loss and its gradients. This is the function that is traced for ``descend``."""
    loss = function(*inputs)
    excluded = set(left_out())
    # Only for the optimiser's parameters: an actor's loss would otherwise also compute the critic's gradients.
    parameters = [
        parameter
        for parameter in stepping.parameters_of(optimizer)
        if parameter.requires_grad and parameter not in excluded
    ]
    gradients = _gradients(loss.value, parameters)

    with th.no_grad():
        tensors = [th.stack([value.float() for value in loss.logged.values()])]
    if loss.per_sample is not None:
        tensors.append(without_half_precision(loss.per_sample.detach()))
    labels = LossLabels(list(loss.logged), loss.per_sample is not None, list(gradients))
    return Result([*tensors, *gradients.values()], labels, n_gradients=len(gradients))


def _gradients(loss: th.Tensor, parameters: list[th.Tensor]) -> dict[th.Tensor, th.Tensor]:
    """Compute the gradient of each parameter that has one, in that parameter's layout and in a storage of its own."""
    if not parameters:
        return {}
    found: Sequence[th.Tensor | None] = th.autograd.grad(loss, parameters, allow_unused=True)
    gradients = {}
    addresses = set()
    with th.no_grad():
        for parameter, grad in zip(parameters, found, strict=True):
            if grad is None:
                continue
            if grad.layout is th.strided:  # Not sparse.
                if grad.stride() != parameter.stride() or grad.untyped_storage().data_ptr() in addresses:
                    grad = th.empty_like(parameter).copy_(grad)
                addresses.add(grad.untyped_storage().data_ptr())
            gradients[parameter] = grad
    return gradients


def _step_after_torch(
    result: Result,
    optimizer: th.optim.Optimizer,
    max_norm: float | None,
    skips_step: Callable[[dict[str, Any]], bool] | None,
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Finish ``Engine.descend`` for a loss that ran on torch."""
    labels: LossLabels = result.labels
    vector = result.tensors[0]
    values = vector.tolist() if vector.is_cpu else vector.unbind()
    logged = dict(zip(labels.logged_names, values, strict=True))
    if skips_step is None or not skips_step(logged):
        stepping.use_torchs_fused_adam(optimizer)
        stepping.step_in_torch(optimizer, labels.gradients(result.tensors), max_norm)
    # After the step, since copying from a GPU waits for it.
    per_sample = result.tensors[1].cpu().numpy() if labels.has_per_sample else None
    return logged, per_sample
