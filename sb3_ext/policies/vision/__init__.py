"""The feature extractors that ``auto`` gives to frames and boards. ``envs/grids.py`` tells which a space holds.

They are small enough to learn in minutes on one core, and they bring their inputs to a good scale by themselves. Their
maps are stored with the channels last, which is the layout in which convolutions are fastest on a CPU.

- ``frames`` has ``FrameCNN``, for screens and pictures.
- ``boards`` has ``BoardCNN``, for boards and mazes.
- ``dicts`` has ``GridsInDict``, which gives each part of a ``Dict`` the extractor that suits it.
- ``base`` has what they share.
"""
