"""All the seats of one invoker: claiming them, keeping them true to the log, and giving them up."""

import asyncio
from collections.abc import Iterator

from mcpyard.events.refusal import Code, Refusal
from mcpyard.services.bus.connection import BusError
from mcpyard.services.bus.frames import Load, Selection
from mcpyard.services.invoker.rates import WINDOW_SECONDS
from mcpyard.services.invoker.seat import Elsewhere, Seat
from mcpyard.services.invoker.session import Basis, Equipment
from mcpyard.services.tasks import Tasks, clock

PROBLEM_SECONDS = 900  # how long the reason for a failure stays on show


class Seats:
    def __init__(self, equipment: Equipment, capacity: int) -> None:
        self.draining = False
        self._equipment = equipment
        self._node = equipment.node
        self._capacity = capacity
        self._tasks = Tasks()
        self._seats: dict[tuple[str, str], Seat] = {}
        self._leaving: set[Seat] = set()  # given up, with sessions still to end
        self._claiming: dict[tuple[str, str], asyncio.Task[None]] = {}

    async def take(self, client: str, account: str) -> Seat:
        """The seat, claimed if need be, with one more user."""
        key = (client, account)
        if key not in self._seats:
            if key not in self._claiming:
                self._claiming[key] = self._tasks.spawn(self._claim(client, account))
            await asyncio.wait([self._claiming[key]])
        seat = self._seats.get(key)
        if seat is None:
            if Basis.at(self._node.state, client, account) is None:
                raise Refusal(Code.UNAVAILABLE, f"The client {client!r} no longer has the account {account!r}.")
            raise Elsewhere
        if not seat.occupied and not self._make_room():
            self._give_up(seat)
            raise Elsewhere
        seat.users += 1
        return seat

    def selected(self, selection: Selection) -> Iterator[Seat]:
        for (client, account), seat in list(self._seats.items()):
            if selection.client in (None, client) and selection.account in (None, account):
                yield seat

    def load(self) -> Load:
        sessions = sum(seat.occupied for seat in self._seats.values()) + len(self._claiming)
        has_room = sessions < self._capacity or any(seat.idle for seat in self._seats.values())
        return Load(sessions, has_room, self.draining or not self._node.presence.current)

    def follow_the_log(self) -> None:
        state = self._node.state
        for (client, account), seat in list(self._seats.items()):
            basis = Basis.at(state, client, account)
            if basis is None:
                self._give_up(seat)
            elif basis != seat.basis:
                seat.rebase(basis)
            elif not state.clients[client].enabled and not seat.users:
                seat.retire()

    def tidy(self) -> None:
        self._leaving = {seat for seat in self._leaving if not seat.empty}
        for seat in list(self._seats.values()):
            seat.tidy()
            # The rate limits and the breaker live here, so the claim is kept until they no longer matter.
            if seat.empty and clock() - seat.used_at > (PROBLEM_SECONDS if seat.problem else WINDOW_SECONDS):
                self._give_up(seat)

    def give_up_all(self) -> None:
        for seat in list(self._seats.values()):
            self._give_up(seat)

    def lose_all(self) -> None:
        """The lease is running out, and others are about to start children of their own."""
        self._leaving.update(self._seats.values())
        self._seats.clear()
        for seat in self._leaving:
            seat.vacate()
            self._tasks.spawn(seat.close(at_once=True))

    async def close(self) -> None:
        self.give_up_all()
        await asyncio.gather(*(seat.close() for seat in self._leaving))
        await self._tasks.finish(2)
        await self._tasks.close()

    async def _claim(self, client: str, account: str) -> None:
        address = self._node.link.address
        try:
            claim = await self._node.owners.claim(client, account, address)
        except BusError:
            return
        finally:
            del self._claiming[client, account]
        basis = Basis.at(self._node.state, client, account)
        if claim is None or address != self._node.link.address:
            return
        if basis is None or self.draining:
            await self._node.owners.release(client, account, claim)
        else:
            self._seats[client, account] = Seat(self._equipment, self._tasks, basis, claim)

    def _make_room(self) -> bool:
        if sum(seat.occupied for seat in self._seats.values()) < self._capacity:
            return True
        longest_idle = min(
            (seat for seat in self._seats.values() if seat.idle), key=lambda seat: seat.used_at, default=None
        )
        if longest_idle is not None:
            longest_idle.retire()
        return longest_idle is not None

    def _give_up(self, seat: Seat) -> None:
        client, account = seat.basis.client, seat.basis.account
        del self._seats[client, account]
        seat.vacate()
        self._leaving.add(seat)
        self._tasks.spawn(self._node.owners.release(client, account, seat.claim))
