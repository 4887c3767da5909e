"""A recording: the program that repeats one call of a function, and the guard that says when it may be used.

A function that cannot be recorded gets a ``Recording`` too. That one has an obstacle in place of a program, and its
guard says when tracing is worth another try.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from stable_baselines3.common.policies import BaseModel

from sb3_ext.fused.guards import Guard, obstacle_in
from sb3_ext.fused.identity import are_same
from sb3_ext.fused.program import Program
from sb3_ext.fused.stepping import OptimizerStep, parameters_of
from sb3_ext.fused.tracing import Tracer
from sb3_ext.fused.watching import Watcher
from sb3_ext.utils.devices import to_device

# What a function is given: an array, which it gets as a tensor; a dict of such values; or a constant such as None.
Input: TypeAlias = Any
Function: TypeAlias = Callable[..., "Result | th.Tensor | tuple[th.Tensor, ...]"]
HAS_SIDE_EFFECTS = "the code changes a Python value as it runs, or draws random numbers outside torch"


class Result(NamedTuple):
    """What a function returned: a flat list of tensors, and plain data that says what they are.

    :param tensors: The last ``n_gradients`` are gradients.
    :param labels: For a loss, the engine's ``LossLabels``. For any other function, whether it returned a tuple.
    """

    tensors: list[th.Tensor]
    labels: Any = None
    n_gradients: int = 0


def call_on_torch(function: Function, inputs: Sequence[Input], device: th.device, trains: bool) -> Result:
    """Call a function in the ordinary way, with its inputs as tensors on the device.

    :param trains: Whether gradients are on. The function then returns its own ``Result``, and otherwise tensors.
    """
    th.clear_autocast_cache()  # Autocast would go on using its copies of the weights from before the last update.
    with th.set_grad_enabled(trains):
        returned = function(*to_device(inputs, device))
    if isinstance(returned, Result):
        return returned
    tensors: Any = returned
    if isinstance(tensors, tuple):
        return Result([without_half_precision(tensor) for tensor in tensors], labels=True)
    return Result([without_half_precision(tensors)], labels=False)


def without_half_precision(tensor: th.Tensor) -> th.Tensor:
    """Turn the half precision that autocast gives into float32. NumPy has no bfloat16."""
    return tensor.float() if tensor.dtype in (th.bfloat16, th.float16) else tensor


class Recording:
    """One function's recording, for inputs of certain shapes and dtypes. Call ``record`` once to fill it.

    To run it: ``load`` the inputs, check ``guard``, call each of the ``steps``, and read ``outputs``. If ``steps`` is
    None, the function must run on torch, and ``obstacle`` says why.

    :param inputs: The inputs of the call that is to be traced.
    :param captured: What the function carries besides its inputs, from ``captured_by``.
    :param optimizer: For a loss, the optimiser whose parameters get gradients. Otherwise None.
    :param root: The network. It is traced in training mode for a loss, and otherwise in evaluation mode.
    :param holders: Other objects whose attributes the function may read.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        captured: Sequence[object],
        optimizer: th.optim.Optimizer | None,
        root: BaseModel,
        *holders: object,
    ):
        # The program reads its inputs from these arrays, so each call's inputs are copied into them.
        self.inputs = [_map_arrays(_aligned_copy, value) for value in inputs]
        self.optimizer = optimizer
        self._captured = captured
        self._root = root
        self._watcher = Watcher(root, holders)
        self.guard = self._watcher.guard
        self.obstacle = obstacle_in(list(root.modules()))
        arrays = [value for value in _leaves([*self.inputs, *captured]) if isinstance(value, np.ndarray)]
        self.n_bytes = sum(array.nbytes for array in arrays)

        # What `record` fills in.
        self.program: Program | None = None
        self.steps: list[Callable[[], object]] | None = None
        self.outputs: list[np.ndarray] = []  # The result's tensors, less the gradients. Each run overwrites them.
        self.labels: Any = None
        # If the user's code ran: the part of `guard` that is about its state. Anything may change that state, even an
        # environment, so this part is checked before every run.
        self.user_guard: Guard | None = None

        # What the engine keeps here.
        self.optimizer_step: OptimizerStep | None = None
        self.n_uses = 0
        self.n_early_failures = 0  # How many recordings in a row, just before this one, were soon out of date.
        self.back_off = 0  # The calls that are still to run on torch before the function is traced again.

        self._guard_arguments()

    def _guard_arguments(self) -> None:
        """Guard what can change inside the constant inputs and captured values, and the optimiser's parameters."""
        constants = [value for value in _leaves(self.inputs) if not isinstance(value, np.ndarray)]
        for value in (*self._captured, *constants):  # A list, say, can change in place.
            self._watcher.follower.follow(value)
        if self.optimizer is not None:
            self.guard.expect_length(self.optimizer.param_groups)
            for group in self.optimizer.param_groups:
                self.guard.expect_length(group["params"])
            self.guard.trained += parameters_of(self.optimizer)

    def is_current(self) -> bool:
        """Whether this recording still decides how its function runs."""
        return self.back_off > 0 or self.guard.holds()

    def load(self, inputs: Sequence[Input], captured: Sequence[object]) -> bool:
        """Copy the inputs in for the next run. Return False if they or the captured values are not like the traced."""
        if captured is not self._captured and not are_same(captured, self._captured):
            return False
        return _copy_inputs(self.inputs, inputs)

    def record(self, function: Function, compiles: bool) -> Result | None:
        """Trace the function on the stored inputs, and build the guard and the program.

        :param compiles: False only looks for obstacles, and builds no program.
        :return: The result of the traced call if its effects stand, which is when there is no program. None if the
            caller must still make the call: by running the program if there is one, and otherwise on torch.
        """
        watcher = self._watcher
        del self._watcher  # It holds on to all that it saw.
        if self.obstacle is not None:
            for module in self._root.modules():
                watcher.add_module(module)
            watcher.finish()
            return None

        with th.inference_mode(False), _without_argument_validation():
            tracer = Tracer()
            result = self._trace(function, tracer, watcher)
            if self.obstacle is not None or not compiles:
                return result
            # The first call runs the program too, or a model that was saved and resumed would round differently.
            tracer.roll_back()
            self._compile(tracer, result)
            return None

    def _trace(self, function: Function, tracer: Tracer, watcher: Watcher) -> Result:
        """Call the function under the tracer and the watcher, and note any obstacle that they find."""
        trains = self.optimizer is not None
        device = self._root.device
        inputs = [_map_arrays(th.from_numpy, value) for value in self.inputs]
        input_tensors = [value for value in _leaves(inputs) if isinstance(value, th.Tensor)]

        # The user may override `set_training_mode`. It visits every module, whether the function uses that or not.
        with watcher.watching(finds_modules=False):
            self._root.set_training_mode(trains)
        with watcher.watching(), tracer.tracing():
            result = call_on_torch(function, inputs, device, trains)
        has_side_effects = watcher.saw_side_effects()
        watcher.finish()
        tracer.check_sources([*input_tensors, *self.guard.tensors])

        if watcher.saw_user_code:
            self.user_guard = watcher.user_guard
        if has_side_effects or tracer.has_moved_storage():
            self.obstacle = HAS_SIDE_EFFECTS
            self.guard.expire()  # The first call may only have filled a cache, so the next one is traced again.
        else:
            self.obstacle = obstacle_in(watcher.modules) or watcher.obstacle or tracer.obstacle
        return result

    def _compile(self, tracer: Tracer, result: Result) -> None:
        self.program = Program(tracer.calls, [tracer.view(tensor) for tensor in result.tensors])
        self.steps = self.program.steps
        self.labels = result.labels
        self.n_bytes += self.program.n_bytes
        # A NumPy view is safe only for a tensor that nobody else can move. Gradients are handed out as `.grad`.
        n_private = len(result.tensors) - result.n_gradients
        self.outputs = [tensor.numpy() for tensor in self.program.outputs[:n_private]]


def _map_arrays(function: Callable[..., object], value: Input) -> Input:
    """Apply a function to each array or tensor in an input."""
    if isinstance(value, dict):
        return {name: _map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, np.ndarray | th.Tensor):
        return function(value)
    return value


def _leaves(values: Iterable[Input]) -> Iterator[Input]:
    """Yield the arrays and constants in some inputs, with their dicts flattened."""
    for value in values:
        if isinstance(value, dict):
            yield from _leaves(value.values())
        else:
            yield value


def _aligned_copy(array: np.ndarray | th.Tensor) -> np.ndarray:
    """Copy an array into RAM that torch has aligned. NumPy's alignment varies, and BLAS may round differently then."""
    if isinstance(array, th.Tensor):
        array = array.numpy(force=True)
    return th.tensor(np.array(array, order="C")).numpy()


def _copy_inputs(targets: Sequence[Input], inputs: Sequence[Input]) -> bool:
    """Copy each array among the inputs to its target. Return False if a shape, dtype, key or constant differs."""
    if len(targets) != len(inputs):
        return False
    for target, value in zip(targets, inputs):  # noqa: B905  The keyword `strict` would slow this hot path.
        if target is value:
            continue
        if type(target) is np.ndarray:
            if type(value) is not np.ndarray:
                if isinstance(value, th.Tensor):
                    value = value.numpy(force=True)
                elif not isinstance(value, np.ndarray):
                    return False
            if value.shape != target.shape or value.dtype != target.dtype:
                return False
            target[...] = value
        elif isinstance(target, dict):
            if not isinstance(value, dict) or list(target) != list(value):
                return False
            if not _copy_inputs(list(target.values()), list(value.values())):
                return False
        elif type(target) is not type(value) or target != value:
            return False
    return True


@contextmanager
def _without_argument_validation() -> Iterator[None]:
    """Stop torch's distributions from checking their parameters, since reading those in Python is an obstacle."""
    was_validating = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(was_validating)
