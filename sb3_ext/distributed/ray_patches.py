"""The only place that uses Ray's private names."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Without the first, Ray replaces 127.0.0.1 with the address of the interface that leads to a public DNS server.
_VARIABLES = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that start in here listen on loopback and contact no other address."""
    with ExitStack() as undo:
        for name in _VARIABLES:
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = "0"
        from ray._private import node, ray_constants

        for holder, name, value in (
            (ray_constants, "ENABLE_RAY_CLUSTER", False),
            # With the dashboard and usage reports off, this server still starts, and queries cloud metadata addresses.
            (node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", "")),
        ):
            undo.callback(setattr, holder, name, getattr(holder, name))  # Fails if Ray has moved it.
            setattr(holder, name, value)
        yield
