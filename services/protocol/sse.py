"""Reads a stream of server-sent events, in bounded memory."""

from collections.abc import Iterator

from mcpyard.services.protocol.lines import MAX_MESSAGE, Lines, Overlong

LONGEST_PAUSE_SECONDS = 30


class TooLarge(Exception):
    pass


class Events:
    def __init__(self) -> None:
        self.last_id: bytes | None = None  # from which a legacy stream can be resumed
        self.pause_seconds = 1.0  # before that
        self.restart()

    def restart(self) -> None:
        self._lines = Lines(MAX_MESSAGE + len(b"data: \r"))
        self._data = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The data of each event that `chunk` completes."""
        for line in self._lines.feed(chunk):
            if isinstance(line, Overlong) or len(self._data) > MAX_MESSAGE + 1:
                raise TooLarge
            if line := line.removesuffix(b"\r"):
                name, _, value = line.partition(b":")
                self._take(name, value.removeprefix(b" "))
            elif self._data:
                data, self._data = bytes(self._data), bytearray()
                yield data

    def _take(self, name: bytes, value: bytes) -> None:
        if name == b"data" and value:
            self._data += value + b"\n"
        elif name == b"id":
            self.last_id = value or None
        elif name == b"retry" and value.isdigit():
            self.pause_seconds = min(int(value[:9]) / 1000, LONGEST_PAUSE_SECONDS)
