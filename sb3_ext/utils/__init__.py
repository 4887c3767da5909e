"""Small tools that know nothing of the algorithms. Each module stands alone, and its docstring says what it is for.

Those that you will meet most are ``checks``, which validates arguments, ``jit``, which compiles kernels with Numba,
and ``user_code``, which tells the user's classes and methods from the built-in ones.
"""
