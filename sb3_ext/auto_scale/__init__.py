"""``auto_scale``: learning in any units.

Observations are standardised by the statistics in ``policies/observation_scale.py``, which
``observation_scaling.py`` feeds.

Values are centred and divided by the two numbers in ``policies/return_scale.py``. To see how those are chosen, start
with ``value_range.py``; ``return_scaling.py`` moves them there during training.
"""
