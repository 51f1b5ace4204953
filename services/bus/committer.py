"""Appends commits, and waits until they are in force on every worker."""

import asyncio
import contextlib
import random
from collections.abc import Callable

from mcpyard.events.commit import Commit
from mcpyard.events.refusal import Code, Refusal
from mcpyard.projections.draft import Draft
from mcpyard.services.bus.connection import BusError, Unsent
from mcpyard.services.bus.frames import Applied
from mcpyard.services.bus.link import Link
from mcpyard.services.bus.presence import PROOF_SECONDS, Presence
from mcpyard.services.bus.queries import Queries
from mcpyard.services.bus.replica import Replica
from mcpyard.services.bus.store import MAX_STORED, Store
from mcpyard.services.bus.streams import Conflict
from mcpyard.services.tasks import clock, new_id, now

PATIENCE_SECONDS = 15

Decide = Callable[[Draft], object]


class Committer:
    def __init__(self, store: Store, replica: Replica, presence: Presence, link: Link, queries: Queries) -> None:
        self._store = store
        self._replica = replica
        self._presence = presence
        self._link = link
        self._queries = queries
        self._turn = asyncio.Lock()
        queries.serve(Applied, self._on_applied)

    async def commit(self, actor: str, command: str, decide: Decide) -> int:
        """Stores what `decide` does to a draft, and returns its position, or the last one if it changed nothing.

        `decide` runs again on the newer state whenever another worker commits first.
        """
        position = await self.append(actor, command, decide)
        await self._spread(position)
        return position

    async def append(self, actor: str, command: str, decide: Decide) -> int:
        """`commit`, without the wait for the other workers."""
        end = clock() + PATIENCE_SECONDS
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._turn.acquire()
        except TimeoutError:
            raise _gave_up(Conflict()) from None
        try:
            return await self._persist(new_id(), actor, command, decide, end)
        finally:
            self._turn.release()

    async def _persist(self, id: str, actor: str, command: str, decide: Decide, end: float) -> int:
        state = self._replica.state
        start = doubted = state.position
        while commit := self._draft(id, actor, command, decide):
            try:
                return await self._append(commit)
            except (Conflict, Unsent) as error:
                cause: BusError = error
            except BusError as error:
                # An append that timed out may still land, but only at the position that it was made for.
                cause, doubted = error, commit.position
            if position := await self._landed(id, start):
                return position
            if clock() > end:
                raise _gave_up(cause, in_doubt=state.position < doubted)
        return state.position

    def _draft(self, id: str, actor: str, command: str, decide: Decide) -> Commit | None:
        draft = Draft(self._replica.ledger, self._replica.state, now())
        decide(draft)
        return draft.commit(id, actor, command)

    async def _append(self, commit: Commit) -> int:
        stored = commit.encode()
        if len(stored) > MAX_STORED:
            raise Refusal(Code.INVALID_ARGUMENTS, "The change is larger than the 1 MiB of one commit. Split it.")
        self._replica.ledger.chain.check(stored)  # what cannot be read back would stop every worker
        try:
            outdated = await self._presence.unable_to_read({entry.topic for entry in commit.events})
        except BusError as error:
            raise Unsent(str(error)) from error
        if outdated:
            message = f"This change needs a newer mcpyard than {outdated[0]} runs. Finish the upgrade first."
            raise Refusal(Code.UNAVAILABLE, message)
        if self._replica.state.position >= commit.position:
            raise Conflict("another change came first")
        await self._store.append_commit(stored, commit.position)
        self._replica.accept(commit.position, stored)
        return commit.position

    async def _landed(self, id: str, start: int) -> int | None:
        await asyncio.sleep(random.uniform(0, 0.01))
        try:
            await self._replica.catch_up()
        except BusError:
            await asyncio.sleep(0.1)
        commits = map(Commit.decode, self._replica.ledger.commits[start:])
        return next((commit.position for commit in commits if commit.id == id), None)

    async def _spread(self, position: int) -> None:
        """Returns when every worker with a lease has applied `position`, or has outlived any proof made before."""
        end, reached = clock() + PROOF_SECONDS, {self._link.address}
        while clock() < end:
            with contextlib.suppress(BusError):
                current = self._presence.current
                behind = await self._presence.call_roll() - reached
                answers = await self._queries.ask(behind, Applied("", position), bool, min(1, end - clock()))
                reached |= {address for address, applied in answers.items() if applied}
                if current and behind <= reached:
                    return
            await asyncio.sleep(0.05)

    async def _on_applied(self, query: Applied) -> bool:
        with contextlib.suppress(BusError):
            await self._replica.reach(query.position)
        return self._replica.state.position >= query.position


def _gave_up(cause: BusError, *, in_doubt: bool = False) -> Refusal:
    if in_doubt:
        return Refusal(
            Code.OUTCOME_UNKNOWN, f"The change may or may not be stored: {cause}. Look before you repeat it."
        )
    if isinstance(cause, Conflict):
        return Refusal(Code.OVERLOADED, "Other changes kept coming first, and nothing was stored. Try again.")
    return Refusal(Code.UNAVAILABLE, f"Nothing was stored: {cause}. Try again when NATS is back.")
