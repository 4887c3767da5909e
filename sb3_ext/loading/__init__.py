"""Building a model from a file: this package's, SB3's, or one on the Hugging Face Hub.

Start with ``building.build_model``. Every load goes through it: ``Class.load`` and Ray's workers know the class,
and ``sb3_ext.load`` (in ``load_model``), which saved experts and the command line use, first finds it in the file.

``build_model`` takes its steps from ``attributes`` (or ``sb3_files`` for a file of SB3's), ``environment``,
``network_limit`` and ``weights``. The file format itself is in ``sb3_ext.saving``.
"""
