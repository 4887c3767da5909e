"""Making Ctrl-C wait for a moment at which nothing is half done, such as a stored step or a saved file."""

import signal
import threading
from collections.abc import Callable
from types import FrameType, TracebackType


class DeferredInterrupt:
    """A context in which Ctrl-C is noted, and takes effect at the next call of ``check`` or at the end.

    Python handles signals only in the main thread, so in any other this does nothing.

    :param is_strict: For short work that must never be cut. Every Ctrl-C then waits, and so does a handler of the
        program's own. Otherwise a second Ctrl-C takes effect at once, and such a handler is left in charge.
    """

    def __init__(self, is_strict: bool = False):
        self.is_strict = is_strict
        self.is_requested = False
        self._replaced_handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> "DeferredInterrupt":
        handler = signal.getsignal(signal.SIGINT)
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and callable(handler) and (self.is_strict or handler is signal.default_int_handler):
            self._replaced_handler = handler
            signal.signal(signal.SIGINT, self._note_request)
        return self

    def _note_request(self, number: int, frame: FrameType | None) -> None:
        if not self.is_strict:
            self.check()
        self.is_requested = True

    def check(self) -> None:
        """Let a Ctrl-C that is waiting take effect, which normally raises ``KeyboardInterrupt``."""
        if self.is_requested:
            self.is_requested = False
            handler = self._replaced_handler or signal.default_int_handler
            handler(signal.SIGINT, None)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # A callback may have installed a handler of its own meanwhile.
        if self._replaced_handler is not None and signal.getsignal(signal.SIGINT) == self._note_request:
            signal.signal(signal.SIGINT, self._replaced_handler)
        try:
            self.check()  # Also in place of another error: Ctrl-C kills subprocess environments, which then fail.
        finally:
            self._replaced_handler = None
