"""The algorithms. Import them from :mod:`sb3_ext`."""
