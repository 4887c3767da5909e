"""The recordings that are kept of one function, within a limit on their number and their bytes."""

from collections.abc import Iterator, Sequence

from sb3_ext.fused.recording import Input, Recording

# Enough for every size of batch that `predict` records, which is up to 64, and a few more.
MAX_RECORDINGS = 80
# The RAM for the recordings of a function without gradients.
MAX_BYTES_FOR_INFERENCE = 32 * 2**20
# The same for a loss, whose recordings also hold a backward pass and the gradients.
MAX_BYTES_FOR_A_LOSS = 256 * 2**20
# Tracing takes far longer than a call on torch, so a full cache turns this many calls away for each that it admits.
MISSES_PER_ADMISSION = 100


class RecordingCache:
    """One function's recordings, for inputs of different shapes and for different captured values.

    A recording's size is known only once it is made, so the cache can exceed ``max_bytes`` by its newest recording.
    """

    def __init__(self, max_bytes: int):
        self.recordings: list[Recording] = []  # The most recently used first.
        self.n_misses = 0  # The calls that were turned away since the last one was admitted.
        self._max_bytes = max_bytes

    def __iter__(self) -> Iterator[Recording]:
        return iter(self.recordings)

    def is_full(self) -> bool:
        """Whether either limit has been reached."""
        n_bytes = sum(recording.n_bytes for recording in self.recordings)
        return len(self.recordings) >= MAX_RECORDINGS or n_bytes >= self._max_bytes

    def pop_matching(self, inputs: Sequence[Input], captured: Sequence[object]) -> Recording | None:
        """Remove and return the recording for such inputs and captured values, if there is one."""
        for recording in self.recordings:
            if recording.load(inputs, captured):
                self.recordings.remove(recording)
                return recording
        return None

    def put_first(self, recording: Recording) -> None:
        """Add a recording as the most recently used."""
        self.recordings.insert(0, recording)

    def admit(self, always: bool) -> bool:
        """Decide whether a call that no recording serves gets a new one, and make room for it if so."""
        if self.is_full() and not always and self.n_misses < MISSES_PER_ADMISSION:
            self.n_misses += 1
            return False
        self.n_misses = 0
        while self.is_full():
            self.recordings.pop()
        return True

    def drop_outdated(self) -> None:
        """Drop the recordings whose guards fail. A full cache keeps only the latest, so that training finds room."""
        self.recordings = [recording for recording in self.recordings if recording.is_current()]
        if self.is_full():
            del self.recordings[1:]
        self.n_misses = 0
