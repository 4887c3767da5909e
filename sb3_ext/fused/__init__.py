"""The fused backend: it runs plain torch code fast on a CPU, by taking Python and torch's dispatcher out of the loop.

The first time that a function is called, its calls to torch are *traced* into a *recording*. Later calls *run* the
recording, mostly in one call to compiled code, on the same weights. Whatever stops a function from being recorded is an
*obstacle*, and the function then runs on torch as usual. This package knows nothing of RL, and is private.

Start reading at ``engine``, which is the way in. Then follow one call:

- ``identity`` and ``cache`` find the recording for a function and its inputs.
- ``recording`` makes a recording, with the help of the modules below.
- ``tracing`` notes each call of an ATen operator (torch's low-level operators), the backward pass included.
- ``watching`` and ``following`` find the Python values that those calls depend on, and ``guards`` checks before each
  run that these are unchanged.
- ``program`` drops needless calls and allocates the intermediate results. ``lowering`` turns each call into
  ``instructions`` for the compiled ``kernels``.
- ``stepping`` takes the optimiser's step.

``operators`` has compiled versions of a few losses, which update rules call directly.
"""
