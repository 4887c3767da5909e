"""Converting between tables and arrays.

Start with ``layout.py``, which says which columns become which entries of an observation or action. It is the only
module here that needs no pandas, so the others are imported inside the functions that use them.

- ``files.py`` gets the named columns out of a DataFrame or a file.
- ``cells.py`` decides what each column holds, and converts its cells to numbers.
- ``times.py`` works out which row follows which. ``dates.py`` parses the column of times for it.

Errors raised here do not name the table. The caller puts the table's path in front of the message.
"""
