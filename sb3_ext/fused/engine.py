"""Runs functions of tensors on arrays: replayed where that computes what torch would, and on torch otherwise."""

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
from sb3_ext.fused.cache import MOST_BYTES_FOR_A_LOSS, MOST_BYTES_FOR_INFERENCE, RecordingCache
from sb3_ext.fused.guards import NOT_ON_THE_CPU
from sb3_ext.fused.identity import captured_by, code_of
from sb3_ext.fused.recording import MOVES, Function, Input, Recording, Result, evaluate, widened
from sb3_ext.fused.tracing import is_tracing

# A function whose recordings end this young, this often in a row, runs on torch for twice as long each time.
_YOUNG, _PATIENCE = 50, 4
AUTOCAST = "autocast is on"
_TOO_VARIED = "its inputs' shapes, or the values in its closure, vary too much"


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
        self.recordings: dict[Hashable, RecordingCache] = {}  # By function.
        self._distributions = _distributions_in(root)
        self._n_threads = th.get_num_threads()
        self.lock = threading.RLock()  # Recordings hold their intermediate values, and threads may share a model.

    def run(
        self, function: Callable[..., th.Tensor | tuple[th.Tensor, ...]], *inputs: Input, replays: bool = True
    ) -> Any:
        """``function(*inputs)``, without gradients. Each tensor that it gives comes as a new array."""
        with self.lock:
            key, captured = self._identify(function)
            replayed = self._replay(key, captured, inputs, None) if replays else None
            done = replayed or self._call(key, captured, function, inputs, None, replays)
            if type(done) is Recording:
                return [array.copy() for array in done.outputs] if done.labels else done.outputs[0].copy()
            arrays = [tensor.numpy(force=True).copy() for tensor in done.tensors]  # type: ignore[union-attr]
            return arrays if done.labels else arrays[0]

    def descend(
        self,
        origin: Callable[..., Loss],
        function: Callable[..., Loss],
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer,
        max_norm: float | None = None,
        left_out: Callable[[], Collection[th.Tensor]] = tuple,
    ) -> tuple[dict[str, Any], np.ndarray | None]:
        """Step the optimiser's parameters down a loss. Returns its ``logged`` and its ``per_sample``.

        Off the CPU, the logged values stay tensors, since reading them waits for the device.

        :param origin: The loss as it was written, by which its recordings are found.
        :param function: Is called on the inputs. It is ``origin``, or only arranges them as its arguments.
        """
        with self.lock:
            key, captured = self._identify(origin)
            if left_out is not tuple:
                other_key, other_captured = self._identify(left_out)
                key = (key, other_key)
                captured = (*captured, *other_captured)
            done = self._replay(key, captured, inputs, optimizer) or self._call(
                key, captured, partial(_with_gradients, function, optimizer, left_out), inputs, optimizer, True
            )
            names, n_others, parameters = done.labels
            if isinstance(done, Result):
                logged, grads = done.tensors[0], dict(zip(parameters, done.tensors[n_others:], strict=True))
                stepping.use_fused_step(optimizer)
                stepping.step_in_torch(optimizer, grads, max_norm)
                values = logged.tolist() if logged.is_cpu else logged.unbind()
                return dict(zip(names, values, strict=True)), done.tensors[1].cpu().numpy() if n_others > 1 else None

            step = done.step
            if step is None or step.state is not optimizer.state or (self.is_watchful and not step.guard.holds()):
                grads = dict(zip(parameters, done.program.outputs[n_others:], strict=True))  # type: ignore[union-attr]
                step = done.step = stepping.OptimizerStep(optimizer, grads)
            step.take(max_norm)
            return dict(zip(names, done.outputs[0].tolist())), done.outputs[1].copy() if n_others > 1 else None  # noqa: B905

    def check(self) -> None:
        """Forget what no longer holds. Call this before turning ``is_watchful`` off."""
        with self.lock:
            # Kernels are chosen for the count of threads.
            if not self._may_replay() or self._n_threads != th.get_num_threads():
                self.recordings.clear()
            self._n_threads = th.get_num_threads()
            self._distributions = _distributions_in(self._root)
            for cache in self.recordings.values():
                cache.drop_outdated()
                for recording in cache:
                    if recording.step is not None and not recording.step.guard.holds():
                        recording.step = None

    def obstacles(self) -> list[str | None]:
        """For each recording of a loss that still counts: why it runs on torch, or None."""
        if th.is_autocast_enabled("cpu"):
            return [AUTOCAST]
        obstacles: list[str | None] = []
        with self.lock:
            for cache in self.recordings.values():
                losses = [each for each in cache if each.optimizer is not None]
                obstacles += [each.obstacle for each in losses if self.is_trial or each.rest or each.guard.holds()]
                if losses and cache.n_misses:
                    obstacles.append(_TOO_VARIED)
        return obstacles

    def _may_replay(self) -> bool:
        return not (self._settings.backend == "torch" or th.is_autocast_enabled("cpu") or is_tracing())

    def _identify(self, function: Callable[..., object]) -> tuple[Hashable, Sequence[object]]:
        """Return the key of a function's recordings, and the values that it has captured."""
        if type(function) is MethodType and function.__self__ is self._owner:  # The usual case, which must be quick.
            return function.__func__, ()
        return code_of(function), captured_by(function)

    def _replay(
        self, key: Hashable, captured: Sequence[object], inputs: Sequence[Input], optimizer: th.optim.Optimizer | None
    ) -> Recording | None:
        """The usual case: the function's latest recording serves again."""
        cache = self.recordings.get(key)
        if cache is None or not cache.recordings:
            return None
        latest = cache.recordings[0]
        if latest.steps is None or latest.optimizer is not optimizer or not latest.load(inputs, captured):
            return None
        if (self.is_watchful or latest.is_users) and not latest.guard.holds():
            return None
        for step in latest.steps:
            step()
        if self._distributions:
            self._forget_distributions()
        latest.uses += 1
        return latest

    def _forget_distributions(self) -> None:
        """SB3's action distributions keep their latest parameters. A replay sets none, so older ones must go."""
        for distribution in self._distributions:
            distribution.distribution = None

    def _call(
        self,
        key: Hashable,
        captured: Sequence[object],
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        replays: bool,
    ) -> Recording | Result:
        """Any other case. Gives the recording, whose outputs are then up to date, or else what torch gave."""
        trains = optimizer is not None
        if replays:
            self._forget_distributions()
        device = self._root.device
        if device.type != "cpu":
            self.recordings.clear()  # Any are from before the weights were moved.
        if replays and self._may_replay() and device.type == "cpu":
            done = self._call_with_cache(key, captured, function, inputs, optimizer)
            if done is not None:
                return done
        elif trains and self._settings.backend != "torch" and not is_tracing():
            self._report(AUTOCAST if device.type == "cpu" else NOT_ON_THE_CPU)
        if trains or self._root.training:
            self._root.set_training_mode(trains)
        return evaluate(function, inputs, device, trains)

    def _call_with_cache(
        self,
        key: Hashable,
        captured: Sequence[object],
        function: Function,
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
    ) -> Recording | Result | None:
        """Find or make the recording for a call, and replay it. Returns None if torch must still run the call."""
        if key not in self.recordings:
            most_bytes = MOST_BYTES_FOR_INFERENCE if optimizer is None else MOST_BYTES_FOR_A_LOSS
            self.recordings[key] = RecordingCache(most_bytes)
        cache = self.recordings[key]
        recording = next((each for each in cache if each.load(inputs, captured)), None)
        if recording is not None:
            cache.recordings.remove(recording)
        elif not cache.admit(insists=optimizer is not None and self._settings.backend == "fused"):
            if optimizer is not None:
                self._report(_TOO_VARIED)
            return None

        result = None
        if recording is not None and recording.rest:
            recording.rest -= 1
        else:
            is_usable = recording is not None and recording.optimizer is optimizer and not self.is_trial
            if recording is None or not is_usable or not recording.guard.holds():
                recording, result = self._record(function, captured, inputs, optimizer, recording)
            if result is None:
                recording.uses += 1
        cache.recordings.insert(0, recording)
        if recording.steps is None:
            return result

        recording.load(inputs, captured)  # The function may have written into them.
        for step in recording.steps:
            step()
        self._forget_distributions()
        return recording

    def _record(
        self,
        function: Function,
        captured: Sequence[object],
        inputs: Sequence[Input],
        optimizer: th.optim.Optimizer | None,
        earlier: Recording | None,
    ) -> tuple[Recording, Result | None]:
        self._distributions = _distributions_in(self._root)
        recording = Recording(inputs, captured, optimizer, self._root, self._settings, self._owner)
        recording.guard.result(partial(th.is_autocast_enabled, "cpu"))
        recording.guard.result(th.get_default_dtype)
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


def _distributions_in(root: BaseModel) -> list[Any]:
    return [value for module in root.modules() for value in vars(module).values() if isinstance(value, Distribution)]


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
    tensors += [] if loss.per_sample is None else [widened(loss.per_sample.detach())]
    return Result([*tensors, *grads.values()], (list(loss.logged), len(tensors), list(grads)), len(grads))
