"""The file format, described in docs/saving.md. Private: use ``model.save`` and :func:`sb3_ext.load`."""
