"""Exporting a model's deterministic ``predict`` as an ONNX file.

Torch's exporter traces a ``PredictModule`` on a batch of example inputs. The size of the batch is left open.
"""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.export.predict_module import PredictModule, has_two_layouts
from sb3_ext.saving.archive import Source, atomic_writer
from sb3_ext.utils import extras
from sb3_ext.utils.user_code import is_overridden

if TYPE_CHECKING:
    from onnx import ModelProto

# The oldest opset that torch's exporter writes. `onnx_format` lowers it further.
_EXPORTER_OPSET = 18
# The rows of the example inputs. Torch would take a size of 1 for a constant.
_N_EXAMPLES = 2
# The axes of a batch of images, other than that of the batch.
_IMAGE_AXES = (1, 2, 3)
# The methods of a policy or a network that choose the action. `PredictModule` does their job without calling them all.
_CHOOSING_METHODS = ("predict", "_predict", "get_distribution", "_get_action_dist_from_latent")


def export(model: Any, path: Source) -> None:
    """Write the ONNX file that ``model.export_onnx`` describes."""
    extras.require("onnx", "Exporting to ONNX", "onnx", "onnxscript")
    module = predict_module_of(model)
    space = deepcopy(model.observation_space)  # Sampling from the model's own would move its generator.
    observed = dict(space.items()) if isinstance(space, spaces.Dict) else {"observation": space}
    other_inputs = examples_of_other_inputs(module, _N_EXAMPLES)
    output_names = module.output_names()
    clashes = observed.keys() & {*output_names, *other_inputs}
    if clashes:
        raise ValueError(
            f"The observation's key {min(clashes)!r} is the name of another value in the ONNX file: rename it"
        )

    examples = {name: np.stack([part.sample() for _ in range(_N_EXAMPLES)]) for name, part in observed.items()}
    examples.update(other_inputs)
    layout = model._trainer.names.layout  # The columns of the table that the model learnt from, if it did.
    columns = {} if layout is None else layout.as_data()
    metadata = {role: json.dumps(names, ensure_ascii=False) for role, names in columns.items() if names}
    graph = trace(module, examples, output_names, _open_axes(list(examples), observed), metadata)
    with atomic_writer(path, ".onnx") as file:
        file.write(graph.SerializeToString())


def predict_module_of(model: Any) -> PredictModule:
    """Make the module to trace, unless the user has changed how the model predicts."""
    _reject_overridden_methods(model)
    return PredictModule(model, model._trainer.actions, model._trainer.memory.filter)


def trace(
    module: th.nn.Module,
    examples: dict[str, np.ndarray],
    output_names: list[str],
    open_axes: tuple[dict[int, object], ...] | None = None,
    metadata: dict[str, str] | None = None,
) -> "ModelProto":
    """Turn a module into an ONNX graph.

    :param examples: An example of each input, by name and in order.
    :param open_axes: For each input, the axes that may have another size than in the example. By default none may.
    """
    from sb3_ext.export import onnx_format

    with _silence_exporter(), th.no_grad():
        program = th.onnx.export(
            module.eval(),
            tuple(th.from_numpy(example) for example in examples.values()),
            output_names=output_names,
            dynamic_shapes=None if open_axes is None else (open_axes,),
            opset_version=_EXPORTER_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return onnx_format.portable(program.model, list(examples), metadata or {})


def examples_of_other_inputs(module: PredictModule, n_rows: int) -> dict[str, np.ndarray]:
    """Return an example of each input that follows the observation, by name and in the module's order."""
    examples = {}
    if module.memory is not None:
        examples["state"] = module.memory.blank(n_rows)
        examples["episode_start"] = np.ones(n_rows, bool)
    if module.takes_masks:
        examples["action_masks"] = np.ones((n_rows, module.actions.n), bool)
    return examples


def _open_axes(input_names: list[str], observed: dict[str, spaces.Space]) -> tuple[dict[int, object], ...]:
    """Tell the exporter, for each input, which axes may have another size than in the example."""
    batch = th.export.Dim("batch")
    all_axes = []
    for name in input_names:
        axes: dict[int, object] = {0: batch}
        if name in observed and has_two_layouts(observed[name]):  # The channels may come first or last.
            axes.update(dict.fromkeys(_IMAGE_AXES, th.export.Dim.AUTO))
        all_axes.append(axes)
    return tuple(all_axes)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's messages, which are about its own workings and about packages that no model here needs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _reject_overridden_methods(model: BaseAlgorithm) -> None:
    """Raise if the user has replaced a method that ``predict`` runs and the file would not.

    Such code may hold a safety check for rare states, and no trial of the file would show that it is missing.
    """
    methods: list[tuple[object, tuple[str, ...]]] = [(model, ("predict",))]
    methods += [(module, _CHOOSING_METHODS) for module in model.policy.modules()]
    vec_normalize = model.get_vec_normalize_env()
    if vec_normalize is not None:
        methods.append((vec_normalize, ("normalize_obs", "_normalize_obs")))

    for owner, names in methods:
        for name in names:
            if is_overridden(owner, name):
                raise ValueError(
                    f"`{type(owner).__name__}.{name}` is code of your own, which an exported file would lack. Export "
                    "the model without it, and run that code yourself around the file."
                )
