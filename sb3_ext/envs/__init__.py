"""Spaces, flattening, vector environments and action masks."""
