"""Which learner a model uses: the fused one while that computes what torch would, and the torch one otherwise."""

import warnings
from typing import Any

import torch as th

from sb3_ext.fused import support
from sb3_ext.fused.prediction import Shortcut
from sb3_ext.learners.base import Learner, TorchLearner, Trained
from sb3_ext.settings import Settings


class Backend:
    def __init__(self, settings: Settings, torch_class: type[TorchLearner], fused_class: type[Learner]):
        self.settings, self.torch_class, self.fused_class = settings, torch_class, fused_class
        self.head: Any = None
        self.device_was_chosen = True
        # None until the next `refresh`. The torch learner is there on both backends.
        self.learner: Any = None
        self.torch: Any = None
        self._watch: Any = None
        self._shortcut: Any = None
        self._obstacle: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy's arrays would no longer share memory with its parameters, so it builds its own.
        return {**vars(self), "learner": None, "torch": None, "_watch": None, "_shortcut": None}

    def use_head(self, head: Any) -> None:
        if self.learner is not None and type(head) is type(self.head):
            self.learner.use_head(head)
            self.torch.use_head(head)
        else:
            self.learner = None
        self.head = head

    def can_act(self, policy: Any) -> bool:
        """Whether the learner still chooses actions as the policy would. Quicker than ``refresh``."""
        return self.learner is not None and policy is self._watch.policy and self._watch.acting.unchanged()

    def shortcut(self, policy: Any, network_name: str) -> Shortcut:
        if (shortcut := self._shortcut) is None or not shortcut.fits(policy, self.head):
            shortcut = self._shortcut = Shortcut(policy, network_name, self.head)
        return shortcut

    def refresh(self, policy: Any, networks: list[Trained]) -> None:
        """Choose again if anything that the learner relies on has been replaced."""
        if self.learner is not None and self._watch.unchanged(policy, networks):
            return
        self.learner, backend = None, self.settings.backend
        obstacle = None if backend == "torch" else support.obstacle(policy, networks, self.head)
        if obstacle is not None and backend == "fused":
            raise ValueError(f"`backend='fused'` cannot be used: {obstacle}. Use `backend='auto'`.")
        if obstacle not in (None, self._obstacle) and self.settings.verbose >= 1:
            print(f"Using the torch backend, not the fused one: {obstacle}.")
        if obstacle == support.NOT_ON_THE_CPU != self._obstacle and not self.device_was_chosen:
            warnings.warn(
                f'`device="auto"` chose {policy.device}, which rules out the fused backend. With `device="cpu"`, this '
                "model would run on it, which is the faster way for small networks.",
                stacklevel=2,
            )
        self._obstacle = obstacle
        self.torch = self.torch_class(policy, networks, self.head, self.settings)
        learner: Learner = self.torch
        if obstacle is None and backend != "torch":
            learner = self.fused_class(policy, networks, self.head, self.settings)
        else:
            for trained in networks:
                _use_fused_step(trained.optimizer)
        self.learner, self._watch = learner, support.Watch(policy, networks)


def _use_fused_step(optimizer: th.optim.Optimizer) -> None:
    """Switch Adam to torch's one-kernel step where that exists, unless the user has chosen an implementation."""
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or any(
        optimizer.defaults.get(name) is not None for name in ("fused", "foreach")
    ):
        return
    for group in optimizer.param_groups:
        # Set either way: a loaded group may come from another device.
        fits = all(p.device.type in ("cpu", "cuda") and p.is_contiguous() for p in group["params"])
        group["fused"] = (fits and not group["differentiable"]) or None
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and group["fused"]:
                state["step"] = state["step"].to(parameter.device)
