"""Reading recorded transitions, for ``demonstrations=``, ``learn_offline`` and ``estimate_return``.

Start with ``demonstrations.py``, which stores them in a replay buffer. They get there in two steps:

1. ``sources.py`` reads a dict, a file, a replay buffer or a Minari dataset into named arrays.
2. ``transitions.py`` checks those arrays against the spaces, and pairs each step with its next observation.

A table, such as a spreadsheet, first goes through ``read_table`` in ``table_transitions.py``, which uses ``tables/``.
The model then keeps the names of its columns (``column_names.py``), so that it can decide for the rows of other tables.
"""
