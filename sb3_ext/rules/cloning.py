"""The cloning loss of the rules for continuous actions."""

import torch as th

from sb3_ext import losses
from sb3_ext.replay.batch import Batch


def cloning_loss(actions: th.Tensor, batch: Batch[th.Tensor], chosen: th.Tensor | float = 1.0) -> th.Tensor:
    assert batch.expert_actions is not None and batch.cloning_weights is not None
    return (batch.weights * batch.cloning_weights * chosen * losses.cloning_loss(actions, batch.expert_actions)).mean()
