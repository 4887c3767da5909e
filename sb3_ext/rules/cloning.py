"""The behaviour-cloning term that the rules for continuous actions share."""

import torch as th

from sb3_ext import losses
from sb3_ext.replay.batch import Batch


def cloning_loss(actions: th.Tensor, batch: Batch[th.Tensor], is_cloned: th.Tensor | float = 1.0) -> th.Tensor:
    """Return the weighted mean squared error between the policy's ``actions``, ``(B, D)``, and the expert's.

    :param is_cloned: ``(B,)``, false for samples to leave out. By default all count.
    """
    assert batch.expert_actions is not None and batch.cloning_weights is not None
    weights = batch.weights * batch.cloning_weights * is_cloned
    return (weights * losses.cloning_loss(actions, batch.expert_actions)).mean()
