"""A worker's own copy of the event log, and the read models that follow from it.

Nothing is pushed. A worker reads on when a committer tells it of a new position, and once a second besides. It
checks sequence and hash itself. At a commit that it cannot use, it stops for good.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from mcpyard.events.commit import BrokenLog, hash_of
from mcpyard.events.ledger import Ledger
from mcpyard.projections.state import State
from mcpyard.services.bus.connection import BusError
from mcpyard.services.bus.streams import Stream

log = logging.getLogger(__name__)

_REPLACED = "The event log in NATS is not the one that this worker has read. Restart the worker."


class Replica:
    def __init__(self, stream: Stream) -> None:
        self.ledger = Ledger()
        self.state = State()
        self.broken: str | None = None
        self.watchers: list[Callable[[], object]] = []  # told after each change
        self._stream = stream
        self._created: str | None = None
        self._heard_of = 0  # the newest position that is known to exist
        self._reading = asyncio.Lock()

    async def catch_up(self) -> None:
        """Applies everything that was committed before this call."""
        known = self.state.position
        info = await self._stream.info()
        if info.created != self._created:
            await self._check_same_log()
            self._created = info.created
        if info.state.last_seq < known:
            raise BusError(f"the event log ends at {info.state.last_seq}, before this worker's position {known}")
        await self.reach(max(info.state.last_seq, self._heard_of))  # a former leader may have answered

    async def reach(self, position: int) -> None:
        self._heard_of = max(self._heard_of, position)
        async with self._reading:
            if self.broken:
                raise BusError(self.broken)
            start = self.state.position
            try:
                async with contextlib.aclosing(self._stream.read(start + 1, position)) as commits:
                    async for stored in commits:
                        self._apply(stored.seq, stored.data)
            finally:
                if self.state.position > start:
                    self._tell()
            if self.state.position < position:
                raise BusError(f"the commit at position {self.state.position + 1} cannot be read")

    def accept(self, position: int, stored: bytes) -> None:
        """Applies a commit that this worker has just appended."""
        self._apply(position, stored)
        self._tell()

    def _apply(self, position: int, stored: bytes) -> None:
        if position <= self.state.position:
            return
        try:
            _, events = self.ledger.accept(stored)
            self.state.apply(position, events)
        except BrokenLog as error:
            raise self._break(str(error)) from error
        except (KeyError, ValueError) as error:
            raise self._break(f"The commit at position {position} contradicts the ones before it.") from error

    async def _check_same_log(self) -> None:
        position, head = self.ledger.chain.position, self.ledger.chain.head
        if position:
            tip = await self._stream.get(position)
            if tip is None:
                raise BusError(_REPLACED)
            if hash_of(tip.data) != head:
                raise self._break(_REPLACED)

    def _break(self, reason: str) -> BusError:
        self.broken = reason
        log.error("stopped serving", extra={"cause": reason})
        return BusError(reason)

    def _tell(self) -> None:
        for watcher in self.watchers:
            watcher()
