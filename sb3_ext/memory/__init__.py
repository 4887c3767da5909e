"""The ``memory`` option, which gives the networks an episode's past for tasks where one observation is not enough.

Start with ``traces.py``, which computes the memory traces. ``episode_memory.py`` keeps them during training.
"""
