"""The algorithms. Import them from ``sb3_ext``."""
