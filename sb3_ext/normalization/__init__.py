"""The statistics of the wrappers that normalise a model's observations and rewards.

Two libraries have such wrappers: SB3 has ``VecNormalize``, and Gymnasium has ``NormalizeObservation`` and
``NormalizeReward``. A model that was trained under them acts wrongly without their statistics, so it carries these.

Start with ``statistics.Normalization``, the one object that holds them for a model. The other modules serve it:

- ``states``: the statistics as plain data, which is how a file holds them.
- ``vec_normalize`` and ``gymnasium_wrappers``: reading and writing the wrappers of each library.
- ``restoring``: giving saved statistics to an environment.
- ``freezing``: playing in an environment without changing its statistics.
"""
