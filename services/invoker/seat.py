"""A (client, account) that this invoker owns. The seat outlasts its sessions, and so holds the breaker."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from mcpyard.events.refusal import Code, Refusal
from mcpyard.services.bus.frames import Caller, SeatReport
from mcpyard.services.invoker.breaker import Breaker
from mcpyard.services.invoker.channel import CLOSED
from mcpyard.services.invoker.session import Basis, Equipment, Session
from mcpyard.services.invoker.upstream import StartFailed
from mcpyard.services.tasks import Tasks, clock, until

log = logging.getLogger(__name__)

INTEREST_SECONDS = 30  # gateways renew their callers' subscriptions well within this
LATE_ANSWER_SECONDS = 1
CLOSING_SECONDS = 4


class Elsewhere(Exception):
    """This invoker is not, or is no longer, the one for the work."""


class Seat:
    def __init__(self, equipment: Equipment, tasks: Tasks, basis: Basis, claim: int) -> None:
        self.basis = basis
        self.claim = claim
        self.breaker = Breaker()
        self.turns = _turns(basis)
        self.session: Session | None = None  # the one that takes calls
        self.problem: str | None = None
        self.users = 0
        self.used_at = clock()
        self.interest: dict[str, float] = {}  # resource -> until when someone listens for it
        self._vacated = False
        self._equipment = equipment
        self._tasks = tasks
        self._starting: asyncio.Task[Session | StartFailed] | None = None
        self._retired: dict[Session, asyncio.Task[None]] = {}

    @property
    def occupied(self) -> bool:
        """Whether it counts against the invoker's sessions."""
        return self.session is not None or self._starting is not None or self.users > 0

    @property
    def idle(self) -> bool:
        return self.session is not None and not self.users

    @property
    def empty(self) -> bool:
        return not (self.occupied or self._retired)

    async def ready(self) -> Session:
        """The session, started if need be. All who come during a start share it, and its failure is not kept."""
        while self.session is None:
            if self._vacated:
                raise Elsewhere
            starting = self._starting = self._starting or self._tasks.spawn(self._start())
            await asyncio.wait([starting])
            if starting.cancelled():
                continue  # its basis changed
            outcome = starting.result()
            if isinstance(outcome, StartFailed):
                raise outcome
            return outcome
        return self.session

    async def ready_for(self, caller: Caller) -> Session:
        """With one call at a time, a legacy child's messages can be attributed only if it owes no one else."""
        session = await self.ready()
        if self.basis.definition.max_concurrency == 1 and not session.about.modern:
            channel = session.channel
            if (
                not await until(lambda: not channel.owes_another(caller), LATE_ANSWER_SECONDS)
                and self.session is session
            ):
                self.retire()
            return await self.ready()
        return session

    def leave(self, user: object) -> None:
        self.breaker.release(user)
        self.users, self.used_at = self.users - 1, clock()

    def want(self, uris: Iterable[str]) -> None:
        self.interest |= dict.fromkeys(uris, clock() + INTEREST_SECONDS)

    def rebase(self, basis: Basis) -> None:
        self.retire()
        self.basis, self.turns, self.problem = basis, _turns(basis), None
        self.breaker.reset()

    def vacate(self) -> None:
        """The claim is gone, so no session starts here again."""
        self._vacated = True
        self.retire()

    def retire(self) -> None:
        """The session takes no more calls, and is closed once it has finished those that it has."""
        if self._starting is not None:
            self._starting.cancel()
            self._starting = None
        if session := self.session:
            self.session = None
            self._retired[session] = self._tasks.spawn(self._close_when_done(session))

    async def close(self, *, at_once: bool = False) -> None:
        """Ends every session now. Their calls in flight have an unknown outcome."""
        starting = self._starting
        self.retire()
        for session in list(self._retired):
            session.channel.ended(CLOSED)
        if at_once:
            await asyncio.gather(*(session.close(at_once=True) for session in self._retired))
        if closing := [*self._retired.values(), *filter(None, [starting])]:
            await asyncio.wait(closing)

    def tidy(self) -> None:
        self.interest = {uri: end for uri, end in self.interest.items() if end > clock()}
        session = self.session
        if session is None:
            return
        expired = not self.interest and clock() - self.used_at > self.basis.definition.idle_seconds
        if self.idle and (expired or session.channel.spent):
            self.retire()
        elif (interrupted := session.subscriptions.interrupted) or session.subscriptions.asked_for != set(
            self.interest
        ):
            self._tasks.spawn(session.subscriptions.follow(self.interest))
            if interrupted:
                session.note_tools_changed()

    def report(self, invoker: str) -> SeatReport:
        resting = "down" if self.problem else "idle"
        return SeatReport(
            client=self.basis.client,
            account=self.basis.account,
            invoker=invoker,
            state="running" if self.session else "starting" if self._starting else resting,
            pid=self.session.pid if self.session else None,
            in_flight=sum(session.channel.in_flight for session in [self.session, *self._retired] if session),
            breaker=self.breaker.state(clock()),
            problem=self.problem,
        )

    async def _start(self) -> Session | StartFailed:
        session = Session(self._equipment, self.basis, self._on_end)
        try:
            # An upstream may hold a lock or a port, so one that is on its way out goes first.
            await until(lambda: all(old.channel.in_flight for old in self._retired), CLOSING_SECONDS)
            await session.start()
            if self._starting is not asyncio.current_task():  # it was retired, and a library dropped the cancellation
                await session.close(at_once=True)
                raise asyncio.CancelledError
        except StartFailed as failure:
            self._fail(str(failure))
            self.breaker.failed(failure, clock())
            return failure
        finally:
            if self._starting is asyncio.current_task():
                self._starting = None
        self.session, self.problem, self.used_at = session, None, clock()
        log.info("session started", extra={**self._where(), "pid": session.pid})
        if session.channel.cause is not None:
            self._on_end(session)
        return session

    async def _close_when_done(self, session: Session) -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await until(lambda: not session.channel.in_flight, float("inf"))
            await session.close()
        finally:
            del self._retired[session]

    def _on_end(self, session: Session) -> None:
        if session is self.session:
            if session.channel.cause is not None:
                self._fail(session.problem(f"It {session.channel.cause}."))
            self.retire()

    def _fail(self, problem: str) -> None:
        self.problem = problem
        log.warning("upstream is down", extra={**self._where(), "problem": problem})

    def _where(self) -> dict[str, str]:
        return {"client": self.basis.client, "account": self.basis.account}


def start_refusal(client: str) -> Refusal:
    """What a caller hears of a failed start. The cause may quote stderr, so it is for admins."""
    message = f"The upstream {client!r} did not start; nothing was sent. An admin can see why with sys_get_client."
    return Refusal(Code.UNAVAILABLE, message)


def _turns(basis: Basis) -> asyncio.Semaphore | None:
    limit = basis.definition.max_concurrency
    return None if limit is None else asyncio.Semaphore(limit)
