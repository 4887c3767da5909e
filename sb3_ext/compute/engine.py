"""Runs functions of tensors on arrays: replayed where that computes what torch would, and on torch otherwise."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.policies import BaseModel

from sb3_ext.compute import stepping
from sb3_ext.compute.recording import MOVES, Function, Input, Recording, Result, evaluate
from sb3_ext.compute.tracing import is_tracing

# A function whose recordings end this young, this often in a row, runs on torch for twice as long each time.
_YOUNG, _PATIENCE = 50, 4
_MOST_RECORDINGS = 80  # Of one function, for inputs of different shapes.


class Loss(NamedTuple):
    """What a function gives to ``descend``.

    :param value: The scalar to minimise.
    :param logged: Scalars to report, by name.
    :param per_sample: Anything else that is wanted afterwards, such as priorities.
    """

    value: th.Tensor
    logged: dict[str, th.Tensor]
    per_sample: th.Tensor | None = None


class Switches(Protocol):
    backend: str


class Engine:
    """Puts ``root`` in evaluation mode for ``run``, and in training mode for ``descend``.

    :param settings: The functions may read any attribute of this and of their ``owner``.
    :param report: Is told why a loss runs on torch although it should not.
    """

    def __init__(self, root: BaseModel, settings: Switches, owner: object, report: Callable[[str], None]):
        self._root, self._settings, self._owner, self._report = root, settings, owner, report
        self.is_watchful = True  # While this is false, the caller knows that no code of the user's has run.
        self.is_trial = False  # Then every call is watched anew, and none is replayed.
        self.recordings: dict[str, list[Recording]] = defaultdict(list)  # By function, the latest first.
        self._n_threads = th.get_num_threads()
        self.lock = threading.RLock()  # Recordings hold their intermediate values, and threads may share a model.

    def run(
        self, function: Callable[..., th.Tensor | tuple[th.Tensor, ...]], *inputs: Input, replays: bool = True
    ) -> Any:
        """``function(*inputs)``, without gradients. Each tensor that it gives comes as a new array."""
        with self.lock:
            done = (replays and self._replay(function.__name__, inputs, None)) or self._call(
                function.__name__, function, inputs, None, replays
            )
            if type(done) is Recording:
                return [array.copy() for array in done.outputs] if done.labels else done.outputs[0].copy()
            arrays = [tensor.numpy(force=True).copy() for tensor in done.tensors]  # type: ignore[union-attr]
            return arrays if done.labels else arrays[0]

    def descend(
        self,
        name: str,
        function: Callable[..., Loss],
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer,
        max_norm: float | None = None,
        left_out: Callable[[], Collection[th.Tensor]] = tuple,
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        """Step the optimiser's parameters down a loss. Returns its ``logged`` and its ``per_sample``.

        Off the CPU, the logged values stay tensors, since reading them waits for the device.
        """
        with self.lock:
            done = self._replay(name, inputs, optimizer) or self._call(
                name, partial(_with_gradients, function, optimizer, left_out), inputs, optimizer, True
            )
            names, n_others, parameters = done.labels
            if isinstance(done, Result):
                logged, grads = done.tensors[0], dict(zip(parameters, done.tensors[n_others:], strict=True))
                stepping.use_fused_step(optimizer)
                stepping.step_in_torch(optimizer, grads, max_norm)
                values = logged.tolist() if logged.is_cpu else logged.unbind()
                return dict(zip(names, values, strict=True)), done.tensors[1].cpu().numpy() if n_others > 1 else None

            if done.step is None or (self.is_watchful and not done.step.guard.holds()):
                grads = dict(zip(parameters, done.program.outputs[n_others:], strict=True))  # type: ignore[union-attr]
                done.step = stepping.OptimizerStep(optimizer, grads)
            done.step.take(max_norm)
            return dict(zip(names, done.outputs[0].tolist())), done.outputs[1].copy() if n_others > 1 else None  # noqa: B905

    def check(self) -> None:
        """Forget what no longer holds. Call this before turning ``is_watchful`` off."""
        if not self._may_replay() or self._n_threads != th.get_num_threads():  # Kernels are chosen for the threads.
            self.recordings.clear()
        self._n_threads = th.get_num_threads()
        for recordings in self.recordings.values():
            recordings[:] = [each for each in recordings if each.rest or each.guard.holds()]
            for recording in recordings:
                if recording.step is not None and not recording.step.guard.holds():
                    recording.step = None

    def obstacles(self) -> list[str | None]:
        """For each recording of a loss that still counts: why it runs on torch, or None."""
        losses = [each for some in self.recordings.values() for each in some if each.optimizer is not None]
        return [each.obstacle for each in losses if self.is_trial or each.rest or each.guard.holds()]

    def _may_replay(self) -> bool:
        return not (self._settings.backend == "torch" or th.is_autocast_enabled("cpu") or is_tracing())

    def _replay(self, name: str, inputs: Sequence[Input], optimizer: th.optim.Optimizer | None) -> Recording | None:
        """The usual case: the function's latest recording serves again."""
        for latest in self.recordings[name]:
            if latest.steps is None or latest.optimizer is not optimizer or not latest.load(inputs):
                return None
            if (self.is_watchful or latest.is_users) and not latest.guard.holds():
                return None
            for step in latest.steps:
                step()
            latest.uses += 1
            return latest
        return None

    def _call(
        self,
        name: str,
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        replays: bool,
    ) -> Recording | Result:
        """Any other case. Gives the recording, whose outputs are then up to date, or else what torch gave."""
        recordings, recording = self.recordings[name], None
        if replays := replays and self._may_replay():
            recording = next((each for each in recordings if each.load(inputs)), None)
        if recording is not None:
            recordings.remove(recording)
        if recording is not None and recording.rest:
            recording.rest -= 1
        elif replays and len(recordings) < _MOST_RECORDINGS:
            if (
                recording is None
                or recording.optimizer is not optimizer
                or self.is_trial
                or not recording.guard.holds()
            ):
                recording, result = self._record(function, inputs, optimizer, recording)
                if result is not None:
                    recordings.insert(0, recording)
                    return result
            recording.uses += 1

        if recording is not None:
            recordings.insert(0, recording)
            if recording.steps is not None:
                recording.load(inputs)  # The function may have written into them.
                for step in recording.steps:
                    step()
                return recording
        if optimizer is not None or self._root.training:
            self._root.set_training_mode(optimizer is not None)
        return evaluate(function, inputs, self._root.device, optimizer is not None)

    def _record(
        self,
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        earlier: Recording | None,
    ) -> tuple[Recording, Result | None]:
        recording = Recording(inputs, optimizer, self._root, self._settings, self._owner)
        recording.guard.entry(vars(self._settings), "backend")
        recording.failures = earlier.failures + 1 if earlier and earlier.uses < _YOUNG else 0
        is_restless = recording.failures > _PATIENCE and self._settings.backend != "fused"
        if is_restless and earlier and earlier.steps is not None:
            recording.obstacle = "a Python value that it reads keeps changing"
            recording.guard.expire()
        result = recording.record(function, compiles=not self.is_trial)
        if recording.obstacle and is_restless:
            recording.rest = _YOUNG * 2 ** (recording.failures - _PATIENCE)
        if recording.obstacle and optimizer and (recording.obstacle != MOVES or earlier):  # It may only fill a cache.
            self._report(recording.obstacle)
        return recording, result


def _with_gradients(
    function: Callable[..., Loss],
    optimizer: th.optim.Optimizer,
    left_out: Callable[[], Collection[th.Tensor]],
    *inputs: Input,
) -> Result:
    """The tensors are the logged values, any ``per_sample``, and the gradients, each in memory of its own."""
    loss, others = function(*inputs), set(left_out())
    # Only these: an actor's loss would otherwise also compute the critic's.
    parameters = [each for each in stepping.parameters_of(optimizer) if each.requires_grad and each not in others]
    found = th.autograd.grad(loss.value, parameters, allow_unused=True) if parameters else ()
    grads, addresses = {}, set()
    with th.no_grad():
        for parameter, grad in zip(parameters, found, strict=False):
            if grad is not None and grad.layout is th.strided:
                if grad.stride() != parameter.stride() or grad.untyped_storage().data_ptr() in addresses:
                    grad = th.empty_like(parameter).copy_(grad)
                addresses.add(grad.untyped_storage().data_ptr())
            if grad is not None:
                grads[parameter] = grad
        tensors = [th.stack([value.float() for value in loss.logged.values()])]
    tensors += [] if loss.per_sample is None else [loss.per_sample.detach()]
    return Result([*tensors, *grads.values()], (list(loss.logged), len(tensors), list(grads)))
