"""A link that can be cut: a TCP relay between two loopback ports."""

import socket
import threading
from contextlib import suppress


class Relay:
    """While it is cut, nothing passes and nothing is closed, as when a network drops every packet."""

    def __init__(self, port):
        self._target, self._flowing = ("127.0.0.1", port), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cut, self.mend = self._flowing.clear, self._flowing.set
        self.mend()
        _start(self._accept)

    def close(self):
        self.mend()
        _shut(self._listener)

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                _start(self._join, self._listener.accept()[0])

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            back = _start(self._pump, far, near)
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _shut(sink)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
