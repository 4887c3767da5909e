"""The recordings that are kept of one function, within a limit on their count and their bytes."""

from collections.abc import Iterator

from sb3_ext.fused.recording import Recording

MOST_RECORDINGS = 80
MOST_BYTES_FOR_INFERENCE = 32 * 2**20
MOST_BYTES_FOR_A_LOSS = 256 * 2**20
# Recording takes far longer than a call on torch, so a full cache turns this many calls away for each that it admits.
MISSES_PER_ADMISSION = 100


class RecordingCache:
    """One function's recordings, for inputs of different shapes and for different captured values.

    A recording's size is known only once it is made, so the cache can exceed ``most_bytes`` by its newest one.
    """

    def __init__(self, most_bytes: int):
        self.recordings: list[Recording] = []  # The most recently used first.
        self.n_misses = 0  # The calls that were turned away since the last one was admitted.
        self._most_bytes = most_bytes

    def __iter__(self) -> Iterator[Recording]:
        return iter(self.recordings)

    def is_full(self) -> bool:
        n_bytes = sum(recording.n_bytes for recording in self.recordings)
        return len(self.recordings) >= MOST_RECORDINGS or n_bytes >= self._most_bytes

    def admit(self, insists: bool) -> bool:
        """Decide whether a call that no recording serves gets a new one, and make room for it if so."""
        if self.is_full() and not insists and self.n_misses < MISSES_PER_ADMISSION:
            self.n_misses += 1
            return False
        self.n_misses = 0
        while self.is_full():
            self.recordings.pop()
        return True

    def drop_outdated(self) -> None:
        """Drop the recordings that no longer hold. A full cache keeps only the latest, so that a run finds room."""
        self.recordings = [each for each in self.recordings if each.rest or each.guard.holds()]
        if self.is_full():
            del self.recordings[1:]
        self.n_misses = 0
