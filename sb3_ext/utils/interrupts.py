"""Ctrl-C that waits for a moment at which the model is whole."""

import signal
import threading
from types import FrameType, TracebackType


class DeferredInterrupt:
    """While this is entered, a first Ctrl-C is raised by the next ``check``, and a second one at once.

    It stands aside if the program has its own handler, or outside the main thread.
    """

    def __init__(self) -> None:
        self.is_requested = self._installed = False

    def __enter__(self) -> "DeferredInterrupt":
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._installed = in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._installed:
            signal.signal(signal.SIGINT, self._request)
        return self

    def _request(self, number: int, frame: FrameType | None) -> None:
        self.check()
        self.is_requested = True

    def check(self) -> None:
        if self.is_requested:
            self.is_requested = False
            raise KeyboardInterrupt

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._installed and signal.getsignal(signal.SIGINT) == self._request:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        # Also in place of another error: Ctrl-C kills subprocess environments, which then fail the step.
        self.check()
