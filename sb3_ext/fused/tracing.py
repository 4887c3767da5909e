"""Tracing: noting the calls to ATen operators that a function makes, while it really runs.

A ``Tracer`` sits below autograd in torch's dispatcher, so it sees the backward pass too. It notes each tensor as a
``View``: a storage and a layout. Operators that only make views, such as ``transpose``, therefore need no entry.

A list of calls can stand for the function only if the next call would make the same list. The tracer notes an
*obstacle* when it sees a reason to doubt that, such as a tensor's value being read in Python.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch as th
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_ext.fused.kernels.base import Kernel
from sb3_ext.fused.kernels.sequence import KernelSequence

READS_VALUES = "the code reads a tensor's values in Python, as `.item()`, `.numpy()` or `if tensor:` do"
# These methods take a tensor's values to Python without passing through the dispatcher.
_VALUE_READERS = {th.Tensor.numpy, th.Tensor.tolist, th.Tensor.__array__, th.Tensor.__repr__, th.Tensor.__dlpack__}
_this_thread = threading.local()  # Its `tracer` is the one that is active, if any.


class Storage:
    """The bytes behind one or more tensors of a trace.

    :param n_bytes: The size.
    :param tensor: Any tensor that has these bytes, or None until a ``Program`` allocates them.
    :param is_intermediate: Whether a call computes the contents. Inputs, weights and constants are not intermediate.
    """

    __slots__ = ("is_intermediate", "n_bytes", "tensor")

    def __init__(self, n_bytes: int, tensor: th.Tensor | None = None, is_intermediate: bool = True):
        self.n_bytes = n_bytes
        self.tensor = tensor
        self.is_intermediate = is_intermediate


class View(NamedTuple):
    """A tensor as it was at one call. The offset and the strides count elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: th.dtype

    @property
    def layout(self) -> tuple[int, tuple[int, ...], tuple[int, ...], th.dtype]:
        """Everything but the storage."""
        return self.offset, self.shape, self.strides, self.dtype


class Call(NamedTuple):
    """One traced call of an ATen operator or of a kernel. Its tensors have become views, and its lists tuples.

    :param reads: The storages of the tensors among the arguments.
    :param mutates: The storages that the call writes in place.
    """

    operator: OpOverload | Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    results: tuple[View | None, ...]
    reads: list[Storage]
    mutates: list[Storage]

    @property
    def name(self) -> str:
        """The operator's name without its overload, such as ``add_``. It is empty for a kernel."""
        return "" if isinstance(self.operator, Kernel) else self.operator.overloadpacket.__name__

    @property
    def is_random(self) -> bool:
        """Whether the call draws from torch's random generator."""
        return not isinstance(self.operator, Kernel) and th.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def writes(self) -> list[Storage]:
        """The storages that the call writes, in place or as results."""
        return [*self.mutates, *(view.storage for view in self.results if view is not None)]


class Tracer(TorchDispatchMode):
    """Collects ``calls`` inside ``with tracer.tracing():``. If ``obstacle`` is then set, they must not be used."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        # By address. Each keeps a tensor alive, so that no address is used twice during the trace.
        self._storages: dict[int, Storage] = {}
        self._literals: set[Storage] = set()  # Made from Python's numbers, by `torch.tensor` and the like.
        # What `roll_back` needs.
        self._original_contents: dict[Storage, th.UntypedStorage] = {}
        self._original_rng_state = th.get_rng_state()
        self._used_rng = False

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace what this thread does inside the block."""
        _this_thread.tracer = self
        try:
            with self, _PythonLevelMode(self):
                yield
        finally:
            _this_thread.tracer = None

    def note_obstacle(self, obstacle: str) -> None:
        """Give up tracing for this reason, unless there is an earlier one. The function itself carries on."""
        if self.obstacle is None:
            self.obstacle = obstacle

    def view(self, tensor: th.Tensor, is_intermediate: bool = False) -> View:
        """Describe a tensor as it is now. ``is_intermediate`` applies only if its storage is new to this trace."""
        torch_storage = tensor.untyped_storage()
        address = torch_storage.data_ptr()
        storage = self._storages.get(address)
        if storage is None:
            # All empty tensors share the address 0, and need no allocation.
            storage = Storage(torch_storage.nbytes(), tensor.detach(), is_intermediate and address != 0)
            self._storages[address] = storage
        elif torch_storage.nbytes() > storage.n_bytes:
            self.note_obstacle("the code uses two tensors whose storages overlap")
        return View(storage, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _to_views(self, value: object, storages: list[Storage]) -> Any:
        """Replace the tensors in an argument by views and its lists by tuples, and add to ``storages`` those used."""
        if isinstance(value, list | tuple):
            return tuple([self._to_views(item, storages) for item in value])
        if not isinstance(value, th.Tensor):
            return value
        if not _is_plain_tensor(value):
            self.note_obstacle(f"the code uses a {value.type()} that is not a plain, dense tensor on the CPU")
            return None
        view = self.view(value)
        storages.append(view.storage)
        return view

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch would pass each call through a wrapper of Dynamo's.

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return _call_unwatched(self._call_and_note, operator, args, kwargs or {})

    def _call_and_note(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        """Call an operator, and add the call to the trace."""
        info = _describe(operator)
        if self.obstacle is not None or info.only_makes_a_view:
            if info.name == "lift_fresh" and _is_plain_tensor(args[0]):  # `torch.tensor` ends with this operator.
                self._literals.add(self.view(args[0]).storage)
            return operator(*args, **kwargs)

        if th.Tag.nondeterministic_seeded in operator.tags:
            self._used_rng = True
        reads: list[Storage] = []
        traced_args = self._to_views(args, reads)
        traced_kwargs = {name: self._to_views(value, reads) for name, value in kwargs.items()}
        mutates: list[Storage] = []
        for position, name in info.mutated_arguments:
            argument = args[position] if position < len(args) else kwargs.get(name)
            self._to_views(argument, mutates)
        self._save_contents(mutates)
        obstacle = info.obstacle or _obstacle_in_arguments(info.name, traced_args, traced_kwargs)
        if obstacle is not None:
            self.note_obstacle(obstacle)

        result = operator(*args, **kwargs)

        tensors = result if isinstance(result, list | tuple) else (result,)
        if not all(tensor is None or _is_plain_tensor(tensor) for tensor in tensors):
            self.note_obstacle(f"the operator `{info.name}` returns something other than a plain tensor on the CPU")
        if self.obstacle is None:
            results = tuple([None if tensor is None else self.view(tensor, is_intermediate=True) for tensor in tensors])
            only_returns_arguments = all(view is None or view.storage in reads for view in results)
            if mutates or not only_returns_arguments:
                self.calls.append(Call(operator, traced_args, traced_kwargs, results, reads, mutates))
        return result

    def _save_contents(self, storages: list[Storage]) -> None:
        """Before a call mutates these storages, keep a copy of those that outlive the function."""
        for storage in storages:
            if storage in self._literals:  # A run would not make the literal anew.
                self.note_obstacle("the code changes, in place, a tensor that it made from Python's numbers")
            elif not storage.is_intermediate and storage not in self._original_contents:
                assert storage.tensor is not None
                self._original_contents[storage] = storage.tensor.untyped_storage().clone()

    def note_kernel_call(self, kernel: Kernel, arguments: list[th.Tensor | int | float], n_results: int) -> None:
        """Add a kernel's call to the trace. Its first ``n_results`` arguments are the tensors that it writes."""
        storages: list[Storage] = []
        args = self._to_views(arguments, storages)
        call = Call(kernel, args, {}, args[:n_results], reads=storages[n_results:], mutates=storages[:n_results])
        self.calls.append(call)

    def check_sources(self, known: list[th.Tensor]) -> None:
        """Note an obstacle if the calls read an outside tensor that is not ``known``: it could be replaced unseen."""
        sources = {self.view(tensor).storage for tensor in known if _is_plain_tensor(tensor)} | self._literals
        for storage in self._storages.values():
            if storage.n_bytes and not storage.is_intermediate and storage not in sources:
                self.note_obstacle("the code uses a tensor that no module holds as a parameter, buffer or attribute")

    def has_moved_storage(self) -> bool:
        """Whether a storage moved during the trace. Another tensor may then have been mistaken for it."""
        return any(
            storage.tensor is not None and storage.tensor.untyped_storage().data_ptr() != address
            for address, storage in self._storages.items()
        )

    def roll_back(self) -> None:
        """Undo what the calls did to tensors that outlive them, and to torch's random generator."""
        if self._used_rng:  # Otherwise this could only undo the draws of another thread.
            th.set_rng_state(self._original_rng_state)
        for storage, contents in self._original_contents.items():
            assert storage.tensor is not None
            storage.tensor.untyped_storage().copy_(contents)


def is_tracing() -> bool:
    """Whether this thread is tracing a function."""
    return getattr(_this_thread, "tracer", None) is not None


def run_kernel(kernel: Kernel, results: list[th.Tensor], *others: th.Tensor | int | float) -> None:
    """Run one of the operators' kernels now, and add the call to the trace if there is one.

    :param results: New, contiguous tensors for the kernel to fill. They are its first arguments.
    :param others: Its other arguments. Tensors are made contiguous.
    """
    arguments = [value.contiguous() if isinstance(value, th.Tensor) else value for value in (*results, *others)]
    _call_unwatched(lambda: KernelSequence([(kernel, arguments)]).run())
    if is_tracing() and _this_thread.tracer.obstacle is None:
        _this_thread.tracer.note_kernel_call(kernel, arguments, len(results))


def _call_unwatched(function: Callable[..., object], *arguments: object) -> object:
    """Call a function out of the ``Watcher``'s sight. The tracer's own work is no dependency, and watching is slow."""
    trace_function = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        sys.settrace(trace_function)


class _OperatorInfo(NamedTuple):
    """What the tracer needs to know of an ATen operator, whatever its arguments."""

    name: str
    only_makes_a_view: bool
    mutated_arguments: list[tuple[int, str]]  # The position and the name of each.
    obstacle: str | None


@cache
def _describe(operator: OpOverload) -> _OperatorInfo:
    name = operator.overloadpacket.__name__
    tags = operator.tags

    # For `index` that depends on the arguments: see `_obstacle_in_arguments`.
    has_dynamic_shape = th.Tag.dynamic_output_shape in tags and name != "index"
    obstacle = None
    if th.Tag.data_dependent_output in tags:
        obstacle = READS_VALUES
    elif has_dynamic_shape or name.startswith(("resize", "set_")):
        obstacle = f"the shape that `{name}` returns may depend on a tensor's values"
    elif operator.namespace != "aten":
        obstacle = f"`{operator}` is not one of torch's own operators"

    mutated_arguments = []
    for position, argument in enumerate(operator._schema.arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        # Batch norm does not declare that it updates its running statistics.
        if is_declared or argument.name.startswith("running_"):
            mutated_arguments.append((position, argument.name))

    only_makes_a_view = obstacle is None and (operator.is_view or th.Tag.inplace_view in tags)
    return _OperatorInfo(name, only_makes_a_view, mutated_arguments, obstacle)


def _obstacle_in_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, object]) -> str | None:
    """Find an obstacle in the traced arguments of an operator that is otherwise fine."""
    if name == "index":
        _, indices = args
        if any(index is not None and index.dtype in (th.bool, th.uint8) for index in indices):
            return "the code indexes a tensor by a mask, so the result's shape depends on the mask's values"
    if kwargs.get("generator") is not None:
        return "the code draws random numbers from a `torch.Generator` of its own"
    return None


def _is_plain_tensor(value: object) -> bool:
    """Whether this is a tensor that a ``View`` describes in full."""
    return (
        isinstance(value, th.Tensor)
        and type(value) in (th.Tensor, th.nn.Parameter)
        and value.is_cpu
        and value.layout is th.strided
        and not (value.is_nested or value.is_quantized or value.is_complex() or value.is_neg())
    )


class _PythonLevelMode(TorchFunctionMode):
    """Intercepts torch's Python functions, for the few things that the dispatcher does not see or sees too late."""

    def __init__(self, tracer: Tracer):
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function in _VALUE_READERS:
            self.tracer.note_obstacle(READS_VALUES)
        elif function is th.nn.functional.one_hot:
            function = _one_hot
        return function(*args, **(kwargs or {}))


def _one_hot(input: th.Tensor, num_classes: int = -1) -> th.Tensor:
    """Stand in for torch's ``one_hot``, which reads the indices to check them. ``scatter_`` checks them too."""
    if num_classes < 0:
        return th.nn.functional.one_hot(input)
    zeros = th.zeros(*input.shape, num_classes, device=input.device)
    return zeros.scatter_(-1, input.unsqueeze(-1), 1.0).long()
