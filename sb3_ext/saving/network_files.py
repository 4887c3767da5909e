"""Reading the file of a policy or a network that was saved alone, as data.

SB3's ``BaseModel.save`` writes it with ``torch.save``: a zip with one pickle, and a member for each tensor's numbers.
The pickle holds the weights and the constructor's arguments, among which are spaces, classes and whole modules.
``unpickling`` reads it, with a vocabulary that this module extends by tensors and modules.
"""

import io
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ext.saving import allow_lists, archive, classes, codec, unpickling
from sb3_ext.saving.archive import Archive, FileError, Source
from sb3_ext.saving.pickle_vocabulary import Vocabulary
from sb3_ext.utils.user_code import is_built_in, is_user_class

# Torch's pickles give the dtype of a tensor's numbers as the name of a storage class.
_STORAGE_DTYPES = {
    "BoolStorage": th.bool,
    "ByteStorage": th.uint8,
    "CharStorage": th.int8,
    "ShortStorage": th.int16,
    "IntStorage": th.int32,
    "LongStorage": th.int64,
    "BFloat16Storage": th.bfloat16,
    "HalfStorage": th.float16,
    "FloatStorage": th.float32,
    "DoubleStorage": th.float64,
}
# A policy's constructor calls these arguments, so each has to be a subclass of its base here.
_CALLED_ARGUMENTS = {
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "activation_fn": nn.Module,
}
_DUMMY_SCHEDULE = object()  # SB3 saves `BasePolicy._dummy_schedule` in place of the learning rate.


def _tensor(
    numbers: th.Tensor, offset: int, shape: tuple, strides: tuple, requires_grad: bool, *_: object
) -> th.Tensor:
    """Build a tensor as a view of a storage's numbers. Strides of 0 could otherwise declare any size."""
    tensor = th.as_strided(numbers, shape, strides, offset)  # Torch checks that it lies within the numbers.
    if tensor.numel() > numbers.numel():
        raise ValueError("it holds a tensor with more entries than it stores")
    return tensor.detach().requires_grad_(requires_grad)


def _parameter(tensor: th.Tensor, requires_grad: bool, *_: object) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad)


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    """Build bytes, which the pickle protocol that torch uses stores as text."""
    return str.encode(text, "latin1")


def _set(items: list[object]) -> set[object]:
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError("it has a nested value where a plain one belongs")
    return set(items)


def _attribute(holder: object, name: str) -> object:
    """Take the place of ``getattr``, for the one attribute that SB3's policies pickle this way."""
    if holder is not BasePolicy or name != "_dummy_schedule":
        raise ValueError("it reads an attribute")
    return _DUMMY_SCHEDULE


def _activation(cls: type, *arguments: object, **keywords: object) -> partial:
    """Return ``partial(cls, ...)``, if a model's file could hold that too."""
    activation = partial(cls, *arguments, **keywords)
    try:
        codec.Encoder().encode(activation)
    except codec.NotData:
        raise ValueError("it holds a `partial` of something other than one of torch's activations") from None
    return activation


# The builder that takes the place of each further function that such a pickle may call.
_BUILDERS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch.Size": tuple,
    "_codecs.encode": _bytes,
    "__builtin__.bytes": _bytes,
    "__builtin__.set": _set,
    "__builtin__.slice": slice,
    "__builtin__.getattr": _attribute,
    "functools.partial": _activation,
}


class _FunctionName(NamedTuple):
    """Stands for a function that a pickle names. It cannot be called, so it is harmless wherever the file puts it."""

    name: str


class _NetworkVocabulary(Vocabulary):
    """A vocabulary that also has tensors, torch's modules, and activations with arguments.

    :param file: The zip file, whose other members hold the tensors' numbers.
    :param folder: Where the zip file keeps its members.
    """

    def __init__(self, file: Archive, folder: str):
        self.file = file
        self.folder = folder
        self.storages: dict[str, th.Tensor] = {}

    def named(self, module: str, name: str) -> object:
        if type(module) is str and type(name) is str:
            if f"{module}.{name}" in _BUILDERS:
                return _FunctionName(f"{module}.{name}")
            if module == "torch" and name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        return super().named(module, name)

    def call(self, function: object, arguments: tuple) -> object:
        if isinstance(function, _FunctionName):
            return _BUILDERS[function.name](*arguments)
        return super().call(function, arguments)

    def new(self, cls: type, arguments: tuple) -> object:
        if _is_plain_module(cls):
            return object.__new__(cls)
        return super().new(cls, arguments)

    def build(self, target: object, state: Any) -> None:
        if _is_plain_module(type(target)):
            classes.set_state(target, state)
        elif type(target) is partial:
            cls, arguments, keywords, _ = state
            checked = _activation(cls, *arguments, **(keywords or {}))
            target.__setstate__((checked.func, checked.args, checked.keywords, None))  # type: ignore[attr-defined]
        elif type(target) is OrderedDict:  # A state dict has an attribute with the versions of its modules.
            vars(target)["_metadata"] = state["_metadata"]
        else:
            super().build(target, state)

    def stored_outside(self, reference: Any) -> th.Tensor:
        """Return the numbers of a storage, on the CPU. Tensors that shared them do so again."""
        _tag, dtype, key, _device, _size = reference
        if type(key) is not str:
            raise ValueError("it has a name that is not text")
        if key not in self.storages:
            content = bytearray(self.file.read(f"{self.folder}data/{key}"))
            self.storages[key] = th.frombuffer(content, dtype=dtype) if content else th.empty(0, dtype=dtype)
        return self.storages[key]

    def has_attributes(self, cls: type) -> bool:
        return _is_plain_module(cls) or super().has_attributes(cls)


def _is_plain_module(cls: object) -> bool:
    """Whether a file may give a module of this class its attributes. Another library's module might run them."""
    if not isinstance(cls, type) or not issubclass(cls, nn.Module):
        return False
    is_sb3s_extractor = issubclass(cls, BaseFeaturesExtractor) and not is_user_class(cls)
    return is_built_in(cls) or is_sb3s_extractor or allow_lists.may_rebuild(cls, nn.Module)


def read_network(source: Source) -> tuple[dict[str, Any], dict[str, th.Tensor]]:
    """Return the constructor's arguments and the weights in the file of a policy or a network."""
    with Archive(source, ".pth") as file, file.reading():
        pickles = [member for member in file.members if member.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise FileError(f"{file.name} is not a policy or a network. Open a whole model with `sb3_ext.load`.")
        vocabulary = _NetworkVocabulary(file, folder=pickles[0].removesuffix("data.pkl"))
        content = file.read(pickles[0], archive.MAX_TENSOR_INDEX_BYTES)
        try:
            saved: Any = unpickling.load(io.BytesIO(content), file.name, vocabulary)
        except FileError as error:
            raise FileError(f"{error}. If you trust the file, pass `allow_pickle=True`.") from error

        arguments = dict(saved["data"])
        _check_called_arguments(arguments)
        if "lr_schedule" in arguments:
            arguments["lr_schedule"] = BasePolicy._dummy_schedule
        return arguments, saved["state_dict"]


def _check_called_arguments(arguments: dict[str, Any]) -> None:
    """Raise unless each argument that a policy's constructor calls is a class of the kind that belongs there."""
    for name in arguments.keys() & _CALLED_ARGUMENTS.keys():
        base = _CALLED_ARGUMENTS[name]
        called = arguments[name]
        if type(called) is partial:
            called = called.func
        if not isinstance(called, type) or not issubclass(called, base):
            raise ValueError(f"its `{name}` is not a subclass of {base.__name__}")
