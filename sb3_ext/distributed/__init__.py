"""Training with many worker processes, on one machine or a Ray cluster. Ray is imported only when training starts.

The user's process is the *learner*. It sends each worker an *order* with its current weights, and gets back the result
of a few steps: transitions for an off-policy model, or a gradient for A3C.

Start with ``transitions.py``, the off-policy learner's loop, or ``a3c.py``. ``actors.py`` has what a worker does with
an order, and ``workers.py`` the pool of Ray processes. ``environments.py`` gives each worker its environment, and
``cluster.py`` starts or joins Ray.
"""

from sb3_ext.distributed.transitions import learn

__all__ = ["learn"]
