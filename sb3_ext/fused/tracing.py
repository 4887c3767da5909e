"""Noting the ATen calls that a function makes, backward pass included. It runs for real meanwhile."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch as th
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_ext.fused.kernels.rows import Kernel
from sb3_ext.fused.kernels.tables import Table

# They take a tensor's numbers to Python, and the dispatcher does not see it.
_READERS = {th.Tensor.numpy, th.Tensor.tolist, th.Tensor.__array__, th.Tensor.__repr__, th.Tensor.__dlpack__}
READS_DATA = "it reads a tensor's values in Python"
_active = threading.local()


class Memory:
    """A tensor's storage. ``tensor`` has its bytes, or is None until a program finds room for it."""

    __slots__ = ("is_made", "n_bytes", "tensor")

    def __init__(self, n_bytes: int, tensor: th.Tensor | None = None, is_made: bool = True):
        self.n_bytes, self.tensor = n_bytes, tensor
        self.is_made = is_made  # By a call, as opposed to an input, a weight or a constant.


class View(NamedTuple):
    """A tensor as it was at one call. The offset and the strides count entries."""

    memory: Memory
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: th.dtype


class Call(NamedTuple):
    """Of an ATen operator, or of a kernel on a row. Tensors are ``View``s, and lists are tuples."""

    operator: OpOverload | Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    results: tuple[View | None, ...]
    reads: list[Memory]
    changes: list[Memory]  # In place.


class Tracer(TorchDispatchMode):
    """``obstacle`` says why the calls would not do the same another time, if that shows."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        self.memories: dict[int, Memory] = {}  # By address. Each keeps a tensor alive, so that none is used twice.
        self.literals: set[Memory] = set()  # From `torch.tensor` and the like.
        self._before: dict[Memory, th.UntypedStorage] = {}
        self._random_state = th.get_rng_state()
        self._has_drawn = False

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def view(self, tensor: th.Tensor, is_made: bool = False) -> View:
        storage = tensor.untyped_storage()
        if (memory := self.memories.get(address := storage.data_ptr())) is None:
            memory = self.memories[address] = Memory(storage.nbytes(), tensor.detach(), is_made and address != 0)
        elif storage.nbytes() > memory.n_bytes:
            self.refuse("two of its tensors overlap")
        return View(memory, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)  # type: ignore[arg-type]

    def _noted(self, value: object, reads: list[Memory]) -> Any:
        if isinstance(value, th.Tensor):
            if not _is_plain(value):
                return self.refuse(f"it has a tensor of the kind {value.type()}")
            reads.append((view := self.view(value)).memory)
            return view
        return tuple([self._noted(item, reads) for item in value]) if isinstance(value, list | tuple) else value

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or each call would pass through its wrapper.

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return _unwatched(self._dispatch, operator, args, kwargs or {})

    def _dispatch(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        kind = _kind_of(operator)
        if self.obstacle is not None or kind.only_views:
            if kind.name == "lift_fresh" and _is_plain(args[0]):
                self.literals.add(self.view(args[0]).memory)
            return operator(*args, **kwargs)

        self._has_drawn |= th.Tag.nondeterministic_seeded in operator.tags
        reads: list[Memory] = []
        changes: list[Memory] = []
        noted = self._noted(args, reads), {name: self._noted(value, reads) for name, value in kwargs.items()}
        for index, name in kind.changed:
            self._noted(args[index] if index < len(args) else kwargs.get(name), changes)
        for memory in changes:
            if memory in self.literals:
                self.refuse("it changes a tensor that was made from Python's numbers")
            elif not memory.is_made and memory not in self._before:
                self._before[memory] = memory.tensor.untyped_storage().clone()  # type: ignore[union-attr]
        if obstacle := kind.obstacle or _obstacle_in(kind.name, *noted):
            self.refuse(obstacle)

        result = operator(*args, **kwargs)
        given = result if isinstance(result, list | tuple) else (result,)
        if not all(each is None or _is_plain(each) for each in given):
            self.refuse(f"`{kind.name}` gives what is no plain tensor")
        elif self.obstacle is None:
            results = tuple([None if each is None else self.view(each, True) for each in given])
            if changes or not all(view is None or view.memory in reads for view in results):
                self.calls.append(Call(operator, *noted, results, reads, changes))
        return result

    def check_sources(self, known: list[th.Tensor]) -> None:
        """Any other tensor that the calls did not make could be replaced unseen."""
        sources = {self.view(tensor).memory for tensor in known if _is_plain(tensor)} | self.literals
        if any(memory.n_bytes and not memory.is_made and memory not in sources for memory in self.memories.values()):
            self.refuse("it uses a tensor that no module holds")

    def has_moved(self) -> bool:
        """Whether a storage has moved meanwhile. Another tensor may then have been mistaken for it."""
        return any(
            memory.tensor is not None and memory.tensor.untyped_storage().data_ptr() != address
            for address, memory in self.memories.items()
        )

    def roll_back(self) -> None:
        """Undo what the calls did to tensors that outlive them, and to the random numbers."""
        if self._has_drawn:  # Otherwise this could only undo the draws of another thread.
            th.set_rng_state(self._random_state)
        for memory, before in self._before.items():
            memory.tensor.untyped_storage().copy_(before)  # type: ignore[union-attr]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        _active.tracer = self
        try:
            with self, _AboveTheDispatcher(self):
                yield
        finally:
            _active.tracer = None


def _unwatched(function: Callable[..., object], *arguments: object) -> object:
    """Our own work is nothing for a ``Witness`` to see, and is slow while one watches."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        sys.settrace(watcher)


class _Kind(NamedTuple):
    name: str
    only_views: bool
    changed: list[tuple[int, str]]  # The arguments that it writes into.
    obstacle: str | None


_KINDS: dict[OpOverload, _Kind] = {}


def _kind_of(operator: OpOverload) -> _Kind:
    if (kind := _KINDS.get(operator)) is None:
        name, tags, obstacle = operator.overloadpacket.__name__, operator.tags, None
        if th.Tag.data_dependent_output in tags:
            obstacle = READS_DATA
        elif (th.Tag.dynamic_output_shape in tags and name != "index") or name.startswith(("resize", "set_")):
            obstacle = f"the shape that `{name}` gives may depend on the values"
        elif operator.namespace != "aten":
            obstacle = f"`{operator}` is not one of torch's own operators"
        changed = [
            (index, argument.name)
            for index, argument in enumerate(operator._schema.arguments)
            # Batch norm does not declare that it updates these.
            if (argument.alias_info is not None and argument.alias_info.is_write)
            or argument.name.startswith("running_")
        ]
        only_views = obstacle is None and (operator.is_view or th.Tag.inplace_view in tags)
        kind = _KINDS[operator] = _Kind(name, only_views, changed, obstacle)
    return kind


def _obstacle_in(name: str, args: tuple[Any, ...], kwargs: dict[str, object]) -> str | None:
    if name == "index" and any(index is not None and index.dtype in (th.bool, th.uint8) for index in args[1]):
        return "the shape that indexing by a mask gives depends on the values"
    return None if kwargs.get("generator") is None else "it draws from a generator of its own"


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, th.Tensor)
        and type(value) in (th.Tensor, th.nn.Parameter)
        and value.is_cpu
        and value.layout is th.strided
        and not (value.is_nested or value.is_quantized or value.is_complex() or value.is_neg())
    )


class _AboveTheDispatcher(TorchFunctionMode):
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
        if function in _READERS:
            self.tracer.refuse(READS_DATA)
        elif function is th.nn.functional.one_hot:
            function = _one_hot
        return function(*args, **(kwargs or {}))


def _one_hot(input: th.Tensor, num_classes: int = -1) -> th.Tensor:
    """Torch's reads the indices to check them, which scattering does too."""
    if num_classes < 0:
        return th.nn.functional.one_hot(input)
    return th.zeros(*input.shape, num_classes, device=input.device).scatter_(-1, input.unsqueeze(-1), 1.0).long()


def is_tracing() -> bool:
    return getattr(_active, "tracer", None) is not None


def run_kernel(kernel: Kernel, results: list[th.Tensor], *entries: th.Tensor | int | float) -> None:
    """For operators of our own. The row is the new tensors ``results``, then ``entries``; tensors are contiguous."""
    row = [entry.contiguous() if isinstance(entry, th.Tensor) else entry for entry in (*results, *entries)]
    _unwatched(lambda: Table([(kernel, row)]).run())
    if is_tracing() and (tracer := _active.tracer).obstacle is None:
        reads: list[Memory] = []
        noted = tracer._noted(row, reads)
        changes = reads[: len(results)]
        tracer.calls.append(Call(kernel, noted, {}, noted[: len(results)], reads[len(results) :], changes))
