"""Learning from experts and from logged actions.

Start with ``guidance.py``, which brings an ``expert`` and ``demonstrations`` into training. ``expert.py`` asks an
expert for actions. ``conservatism.py`` keeps a policy near the logged actions in ``learn_offline``, by a penalty whose
strength comes from the model of the logs in ``logged_actions.py``. The losses themselves are in ``sb3_ext.rules``.
"""
