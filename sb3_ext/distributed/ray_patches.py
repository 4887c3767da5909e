"""Keeping a private Ray off the network.

Ray has no public switches for this, so two of its private names are patched here. No other file uses such names.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# The environment variables that are set to "0".
_SWITCHED_OFF = (
    # While this is on, Ray replaces 127.0.0.1 with the address of the interface that leads to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "RAY_USAGE_STATS_ENABLED",
)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes that start inside this block listen on loopback, and contact no other address."""
    with ExitStack() as undo:
        for name in _SWITCHED_OFF:
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = "0"

        from ray._private import node, ray_constants

        # Ray read the first variable into this constant when it was imported.
        _patch(undo, ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage reports off, this server would start, and query cloud metadata addresses.
        _patch(undo, node.Node, "start_api_server", _start_no_api_server)
        yield


def _patch(undo: ExitStack, holder: object, name: str, value: object) -> None:
    """Replace an attribute until ``undo`` closes. If Ray has moved it, this raises and does not miss silently."""
    original = getattr(holder, name)
    undo.callback(setattr, holder, name, original)
    setattr(holder, name, value)


def _start_no_api_server(node: Any, **unused: object) -> None:
    """Stand in for ``Node.start_api_server``, and note that there is no dashboard."""
    node._webui_url = ""
