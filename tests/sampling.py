import numpy as np

from sb3_ext.replay.sampler import Sampler


def sample(model, size):
    """A batch as the model's rule would get it."""
    return Sampler(model.replay_buffer, None, model._trainer.settings, np.random.RandomState(0)).sample(size)
