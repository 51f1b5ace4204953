"""Many callers' requests over one upstream, each under an id and a progress token of the invoker's own.

A child does not say which call a question or a log line belongs to. It is relayed only when every call that the
child may still be working on, abandoned ones too, is the same caller's. Otherwise it reaches no one.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Protocol

from msgspec import Raw, Struct

from mcpyard.events.refusal import Code, Refusal
from mcpyard.services.bus.frames import Caller
from mcpyard.services.invoker.upstream import NotDelivered, Outgoing, Upstream
from mcpyard.services.protocol import raw, rpc
from mcpyard.services.protocol.raw import Members
from mcpyard.services.protocol.revisions import MODERN, PROGRESS_TOKEN
from mcpyard.services.protocol.rpc import Message, Reply, RpcError
from mcpyard.services.tasks import clock

CLOSED = "was closed"  # the cause of an end that is no fault of the upstream's
MAX_ABANDONED = 1000
MODERN_ABANDON_SECONDS = 10  # that revision forbids further messages about a cancelled request

_OF_A_CALL = ("notifications/message", "notifications/elicitation/complete", "notifications/cancelled")
_NO_ADDRESSEE = (
    "The gateway cannot tell which of its callers this request is for. "
    "Set max_concurrency to 1 for this client, or give each caller an account of its own."
)


class Patron(Protocol):
    """The caller's end of a request."""

    caller: Caller

    def hear(self, method: str, params: Members) -> None: ...

    def ask(self, id: bytes, method: str, params: bytes, respond: Callable[[Reply], None]) -> None: ...


class Pending(Struct, gc=False):
    id: int
    reply: asyncio.Future[Reply]
    patron: Patron | None


class Channel:
    def __init__(self, on_notification: Callable[[str, Members], None], on_end: Callable[[], None]) -> None:
        self.upstream: Upstream
        self.revision: str | None = None
        self.cause: str | None = None  # of its end
        self.spent = False  # a new child would serve better
        self._on_notification = on_notification
        self._on_end = on_end
        self._ids = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._abandoned: dict[int, tuple[tuple[str, str], float]] = {}

    @property
    def in_flight(self) -> int:
        return sum(pending.patron is not None for pending in self._pending.values())

    def next_id(self) -> int:
        return next(self._ids)

    def send(
        self, id: int, method: str, params: bytes, patron: Patron | None = None, tool: bytes | None = None
    ) -> Pending:
        if self.cause is not None:
            raise NotDelivered(f"The upstream {self.cause}; nothing was sent. Try again.", retry=True)
        self.upstream.send(Outgoing(rpc.request(b"%d" % id, method, params), id, method, self.revision, tool))
        pending = self._pending[id] = Pending(id, asyncio.get_running_loop().create_future(), patron)
        return pending

    async def wait(self, pending: Pending) -> Reply:
        try:
            return await pending.reply
        except asyncio.CancelledError:
            self.abandon(pending)
            raise

    def abandon(self, pending: Pending, *, tell: bool = True) -> None:
        if self._pending.pop(pending.id, None) is None:
            return
        pending.reply.cancel()
        self.upstream.abandon(pending.id)
        if tell:
            self.notify("notifications/cancelled", b'{"requestId":%d}' % pending.id)
        if pending.patron is not None:
            until = clock() + MODERN_ABANDON_SECONDS if self.revision == MODERN else math.inf
            self._abandoned = {**self._still_abandoned(), pending.id: (_identity(pending.patron.caller), until)}
            self.spent |= len(self._abandoned) > MAX_ABANDONED

    def notify(self, method: str, params: bytes = rpc.EMPTY) -> None:
        self._tell(Outgoing(rpc.notification(method, params), None, method, self.revision))

    def owes_another(self, caller: Caller) -> bool:
        """Whether the upstream may still be working on a call that someone else has abandoned."""
        return any(who != _identity(caller) for who, _ in self._still_abandoned().values())

    def received(self, data: bytes, during: int | None = None) -> bool:
        message = _parse(data)
        if message is None:
            return False
        if message.method is None:
            return self._on_response(message)
        if message.id:
            self._on_request(bytes(message.id), message.method, bytes(message.params) or rpc.EMPTY, during)
        else:
            self._on_note(message.method, raw.object_or_empty(message.params), during)
        return True

    def failed(self, id: int, refusal: Refusal) -> None:
        if reply := self._settle(id):
            reply.set_exception(refusal)

    def awaits(self, id: int) -> bool:
        return id in self._pending

    def expired(self) -> None:
        self._on_end()

    def ended(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            message = (
                f"The upstream {cause} during the call, which may have run. Check its effect before you repeat it."
            )
            refusal = Refusal(Code.OUTCOME_UNKNOWN, message)
            for id in list(self._pending):
                self.failed(id, refusal)
            self._on_end()

    def _settle(self, id: int | None) -> asyncio.Future[Reply] | None:
        if id is None:
            return None
        pending = self._pending.pop(id, None)
        if pending is None:
            self._abandoned.pop(id, None)
        return None if pending is None or pending.reply.done() else pending.reply

    def _on_response(self, message: Message) -> bool:
        if not (message.result or message.error):
            return False
        if reply := self._settle(_number(message.id)):
            reply.set_result(Reply.of(message))
        return True

    def _on_request(self, id: bytes, method: str, params: bytes, during: int | None) -> None:
        def respond(reply: Reply) -> None:
            self._tell(Outgoing(reply.to(id), revision=self.revision))

        if method == "ping":
            respond(Reply(rpc.EMPTY))
        elif patron := self._addressee(during):
            patron.ask(id, method, params, respond)
        else:
            self.spent |= len(self._callers()) == 1 and bool(self._abandoned)  # or its silence would block for ever
            respond(RpcError(rpc.INVALID_REQUEST, _NO_ADDRESSEE).reply())

    def _on_note(self, method: str, params: Members, during: int | None) -> None:
        if method == "notifications/progress":
            pending = self._pending.get(_number(params.get(PROGRESS_TOKEN)) or 0)
            patron = pending.patron if pending else None
        elif method in _OF_A_CALL:
            patron = self._addressee(during)
        else:
            self._on_notification(method, params)
            return
        if patron is not None:
            patron.hear(method, params)

    def _addressee(self, during: int | None) -> Patron | None:
        if during is not None:
            pending = self._pending.get(during)
            return pending.patron if pending else None
        newest = next((pending.patron for pending in reversed(self._pending.values()) if pending.patron), None)
        return None if newest is None or len(self._callers()) > 1 or self.owes_another(newest.caller) else newest

    def _callers(self) -> set[tuple[str, str]]:
        return {_identity(pending.patron.caller) for pending in self._pending.values() if pending.patron}

    def _still_abandoned(self) -> dict[int, tuple[tuple[str, str], float]]:
        return {id: entry for id, entry in self._abandoned.items() if entry[1] > clock()}

    def _tell(self, message: Outgoing) -> None:
        if self.cause is None:
            with contextlib.suppress(Refusal):
                self.upstream.send(message)


def _identity(caller: Caller) -> tuple[str, str]:
    return caller.principal, caller.session


def _number(id: Raw | None) -> int | None:
    """Some servers give an id back as a string."""
    digits = bytes(id or b"").strip(b'"')
    return int(digits) if digits.isdigit() and len(digits) < 20 else None


def _parse(data: bytes) -> Message | None:
    try:
        try:
            return rpc.decode(data)
        except ValueError:
            return rpc.decode(raw.repaired(data)) if b'"jsonrpc"' in data else None
    except (ValueError, RecursionError):
        return None
