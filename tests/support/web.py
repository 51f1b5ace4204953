"""One HTTP request on a connection of its own, with nothing added and nothing retried."""

import json
import time
import weakref
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE


def fetch(url, method="GET", body=None, headers=None):
    """Returns as soon as the headers of a stream, or all of any other response, have arrived."""
    target = urlsplit(url)
    connection = HTTPConnection(target.netloc, timeout=PATIENCE)
    try:
        with suppress(BrokenPipeError, ConnectionResetError):  # a server may refuse a body before it has read it
            connection.request(method, url.removeprefix(f"http://{target.netloc}"), body, headers or {})
        return Reply(connection)
    except BaseException:
        connection.close()
        raise


class Reply:
    """A response. Iterating gives its JSON-RPC messages as they arrive; `close` hangs up on a stream."""

    def __init__(self, connection):
        response = connection.getresponse()
        self.status, self.headers = response.status, response.headers
        self.close = weakref.finalize(self, _hang_up, response, connection)
        self.is_stream = self.headers.get_content_type() == "text/event-stream"
        if self.is_stream:
            self._messages = _events(response)
        else:
            self.body = response.read()
            self._messages = map(json.loads, [self.body] if self.body else [])
            self.close()

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._messages)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def json(self):
        """The body, or the last message of a stream."""
        return list(self)[-1] if self.is_stream else json.loads(self.body)

    def wait_for(self, method):
        """Reads on to the next notification or request with this method."""
        for message in self:
            if message.get("method") == method:
                return message
        raise AssertionError(f"the stream ended before any {method}")


def _hang_up(response, connection):
    response.close()
    connection.close()


def _events(response):
    data, waiting_since = b"", time.monotonic()
    while line := response.readline():
        field, _, value = line.partition(b":")
        if field == b"data":
            data += value
        elif line.isspace() and data.strip():
            yield json.loads(data)
            data, waiting_since = b"", time.monotonic()
        else:  # keep-alives would hold off the socket's own timeout for ever
            assert time.monotonic() - waiting_since < PATIENCE, "the stream is alive, but no message comes"
