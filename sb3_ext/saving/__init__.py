"""The file format, described in docs/saving.md. Private: use ``model.save`` and ``sb3_ext.load``."""
