"""Waiting on conditions, and doing things at the same time."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

PATIENCE = 60  # seconds; only a failing test waits this long, so it can be generous


def until(condition, seconds=PATIENCE):
    """Polls `condition` and returns its first truthy value."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if outcome := condition():
            return outcome
        time.sleep(0.05)
    raise AssertionError(f"{condition!r} was still false after {seconds} s")


def in_background(function, /, *arguments, **keywords):
    """Starts a call on its own thread and returns its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def together(function, items):
    """`map`, with every call at once."""
    futures = [in_background(function, item) for item in items]
    return [future.result() for future in futures]


def unique(prefix="x"):
    """A valid name that no other test uses."""
    return f"{prefix}-{secrets.token_hex(4)}"


class Gate:
    """Holds calls of the puppet's `wait` tool inside the upstream, until the test lets them through."""

    def __init__(self, folder):
        self.path = folder / unique("gate")
        self.path.mkdir()

    def hold(self, caller):
        """Starts a call, and returns the future of its result once the upstream is working on it."""
        before = self.arrivals
        future = in_background(caller.call, "wait", gate=str(self.path))
        until(lambda: self.arrivals > before or future.done())
        assert self.arrivals > before, future.result()
        return future

    @property
    def arrivals(self):
        return len(list(self.path.glob("arrival-*")))

    def open(self):
        (self.path / "open").touch()
