"""Runs plain torch code fast on a CPU: it is recorded once, and replayed in compiled code. It knows no RL. Private.

``tracing`` notes each ATen call, and ``guards`` the Python values that those calls rest on. ``lowering`` turns the
calls into rows for ``kernels``, and ``program`` lays out their memory and runs them. ``recording`` joins the two,
and ``engine`` is the way in.
"""
