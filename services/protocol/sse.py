"""Reads a stream of server-sent events, in bounded memory."""

from codecs import BOM_UTF8
from collections.abc import Iterator

from mcpyard.services.protocol.lines import MAX_MESSAGE, Lines, Overlong

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 30


class TooLarge(Exception):
    pass


class Events:
    def __init__(self) -> None:
        self.last_id: bytes | None = None  # of the last whole event, from which a legacy stream can be resumed
        self.pause_seconds = 1.0  # before that
        self.restart()

    def restart(self) -> None:
        """Drops what a broken stream left unfinished."""
        self._lines = Lines(MAX_MESSAGE + len(b"data: "))
        self._data: list[bytes] = []
        self._size = 0
        self._id = self.last_id
        self._after_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The data of each event that `chunk` completes."""
        for line in self._lines.feed(self._with_line_feeds(chunk)):
            if isinstance(line, Overlong):
                raise TooLarge
            if line:
                name, _, value = line.partition(b":")
                self._take(name.removeprefix(BOM_UTF8), value.removeprefix(b" "))
                continue
            data = b"\n".join(self._data)
            self._data, self._size, self.last_id = [], 0, self._id
            if data:
                yield data

    def _with_line_feeds(self, chunk: bytes) -> bytes:
        """A line ends with CR, LF or both, and a read may fall between the two."""
        rest = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r") if chunk else self._after_return
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _take(self, name: bytes, value: bytes) -> None:
        if name == b"data":
            self._data.append(value)
            self._size += len(value) + 1
            if self._size > MAX_MESSAGE + 1:
                raise TooLarge
        elif name == b"id":
            self._id = value or None
        elif name == b"retry" and value.isdigit():
            self.pause_seconds = min(max(int(value[:9]) / 1000, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
