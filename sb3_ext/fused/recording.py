"""Recording one call of a function: a program that repeats it, or the reason why there can be none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from stable_baselines3.common.policies import BaseModel

from sb3_ext.fused.guards import Witness, obstacle_in
from sb3_ext.fused.identity import are_same
from sb3_ext.fused.program import Program
from sb3_ext.fused.stepping import OptimizerStep, parameters_of
from sb3_ext.fused.tracing import Tracer
from sb3_ext.utils.devices import to_device

# What a function is given: an array, which it gets as a tensor; a dict of such values; or a constant such as None.
Input: TypeAlias = Any
Function: TypeAlias = Callable[..., "Result | th.Tensor | tuple[th.Tensor, ...]"]
MOVES = "it changes a Python value, or draws random numbers outside torch"


class Result(NamedTuple):
    """Tensors, and plain data that says what they are.

    :param tensors: What the function gave. The last ``n_gradients`` are gradients.
    """

    tensors: list[th.Tensor]
    labels: Any = None
    n_gradients: int = 0


def evaluate(function: Function, inputs: Sequence[Input], device: th.device, trains: bool) -> Result:
    """A function that trains gives its own ``Result``. Any other gives a tensor, or a tuple of them."""
    th.clear_autocast_cache()  # Autocast would go on using its copies of the weights from before the last update.
    with th.set_grad_enabled(trains):
        result = function(*to_device(inputs, device))
    if isinstance(result, Result):
        return result
    tensors: Any = result
    if isinstance(tensors, tuple):
        return Result([widened(tensor) for tensor in tensors], True)
    return Result([widened(tensors)], False)


def widened(tensor: th.Tensor) -> th.Tensor:
    """Turn the half precision that autocast gives into float32. NumPy has no bfloat16."""
    return tensor.float() if tensor.dtype in (th.bfloat16, th.float16) else tensor


def _mapped(function: Callable[..., object], value: Input) -> Input:
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, np.ndarray | th.Tensor) else value


def _own_copy(array: np.ndarray | th.Tensor) -> np.ndarray:
    """Torch aligns what it allocates. BLAS may round differently at other alignments, and NumPy's vary."""
    return th.tensor(np.array(array.numpy(force=True) if isinstance(array, th.Tensor) else array, order="C")).numpy()


def _leaves(values: Iterable[Input]) -> Iterator[Input]:
    for value in values:
        if isinstance(value, dict):
            yield from _leaves(value.values())
        else:
            yield value


def _load(slots: Sequence[Input], inputs: Sequence[Input]) -> bool:
    if len(slots) != len(inputs):
        return False
    for slot, value in zip(slots, inputs):  # noqa: B905  A keyword would slow this hot path.
        if slot is value:
            continue
        if type(slot) is np.ndarray:
            if type(value) is not np.ndarray and isinstance(value, th.Tensor):
                value = value.numpy(force=True)
            if not isinstance(value, np.ndarray) or value.shape != slot.shape or value.dtype != slot.dtype:
                return False
            slot[...] = value
        elif isinstance(slot, dict):
            if not (isinstance(value, dict) and [*slot] == [*value] and _load([*slot.values()], [*value.values()])):
                return False
        elif type(slot) is not type(value) or slot != value:
            return False
    return True


class Recording:
    """For inputs of some shapes. Without ``steps`` the function runs on torch, and ``obstacle`` says why.

    :param captured: What the function carries besides its inputs, from ``captured_by``.
    :param root: Is put in training mode if there is an ``optimizer``, and otherwise in evaluation mode.
    :param holders: Objects whose attributes the function may read.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        captured: Sequence[object],
        optimizer: th.optim.Optimizer | None,
        root: BaseModel,
        *holders: object,
    ):
        self.slots, self.optimizer = [_mapped(_own_copy, value) for value in inputs], optimizer
        self._root, self._witness = root, Witness(root, holders)
        self.guard, self.obstacle = self._witness.guard, obstacle_in(list(root.modules()))
        self._captured = captured
        self.n_bytes = sum(value.nbytes for value in _leaves([*self.slots, *captured]) if isinstance(value, np.ndarray))
        constants = [value for value in _leaves(self.slots) if not isinstance(value, np.ndarray)]
        for value in (*captured, *constants):  # A list, say, can change in place.
            self._witness.follow(value)
        if optimizer is not None:
            for listed in (optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)):
                self.guard.size(listed)
            self.guard.trained += parameters_of(optimizer)
        self.is_users = False  # Then an environment, say, may change what it rests on at any time.
        self.program: Program | None = None
        self.steps: list[Callable[[], object]] | None = None
        self.outputs: list[np.ndarray] = []
        self.labels: Any = None
        self.step: OptimizerStep | None = None
        # The calls that it has served, those for which it still stays on torch, and how many before it ended young.
        self.uses = self.rest = self.failures = 0

    def load(self, inputs: Sequence[Input], captured: Sequence[object]) -> bool:
        """Copy the inputs in for the next replay, if their shapes and the captured values are those recorded."""
        return (captured is self._captured or are_same(captured, self._captured)) and _load(self.slots, inputs)

    def record(self, function: Function, compiles: bool) -> Result | None:
        """Gives the result of the run that was watched, if that has to stand because it cannot be replayed."""
        root, witness, trains = self._root, self._witness, self.optimizer is not None
        del self._witness
        if self.obstacle is not None:
            for module in root.modules():
                witness.note_module(module)
            witness.finish()
            return None

        with th.inference_mode(False), _unvalidated():
            tracer = Tracer()
            given: list[th.Tensor] = []

            def as_given(slot: np.ndarray) -> th.Tensor:
                given.append(th.from_numpy(slot))
                return given[-1]

            tensors = [_mapped(as_given, slot) for slot in self.slots]
            with witness.watching(finds_modules=False):
                root.set_training_mode(trains)
            device = root.device
            with witness.watching(), tracer.tracing():
                result = evaluate(function, tensors, device, trains)
            has_moved = witness.has_moved()
            witness.finish()
            tracer.check_sources([*given, *self.guard.tensors])
            has_moved = has_moved or tracer.has_moved()
            if has_moved:
                self.guard.expire()
            self.obstacle = MOVES if has_moved else obstacle_in(witness.modules) or witness.obstacle or tracer.obstacle
            self.is_users = witness.saw_users_code
            if self.obstacle is not None or not compiles:
                return result

            tracer.roll_back()  # The first call is replayed too, or a resumed run would round otherwise.
            self.program = Program(tracer.calls, [tracer.view(tensor) for tensor in result.tensors])
            self.steps, self.labels = self.program.steps, result.labels
            self.n_bytes += self.program.n_bytes
            # A NumPy view is safe only of a tensor that nobody else can move. Gradients are handed out as `.grad`.
            private = self.program.outputs[: len(result.tensors) - result.n_gradients]
            self.outputs = [tensor.numpy() for tensor in private]
            return None


@contextmanager
def _unvalidated() -> Iterator[None]:
    """Torch's distributions would read their parameters to check them."""
    before = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(before)
