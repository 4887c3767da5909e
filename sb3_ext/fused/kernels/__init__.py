"""The compiled kernels. Each takes a row of 64-bit entries: addresses, sizes, strides and the bits of numbers."""
