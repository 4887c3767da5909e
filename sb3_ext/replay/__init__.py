"""Experience replay: one buffer in which priorities, n-step returns, frame sharing and demonstrations combine.

Start with ``batch.py``, which has what goes into a buffer and what comes out, and then read ``buffer.py``. The buffer
keeps its observations in ``observations.py`` and its priorities in ``priorities.py``. A trainer draws batches through
``sampler.py``. A model may also have any other SB3 buffer, such as HER's: ``building.py`` checks that the buffer suits
the model's settings, and ``any_buffer.py`` reads from it.
"""

from sb3_ext.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
