"""The losses as compiled kernels, for both backends. Private."""
