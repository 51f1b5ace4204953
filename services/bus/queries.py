"""Questions from one worker to others, over the link."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from mcpyard.services.bus.frames import Frame, Response
from mcpyard.services.bus.link import Link
from mcpyard.services.tasks import Tasks, new_id

F = TypeVar("F", bound=Frame)
T = TypeVar("T")


class Queries:
    def __init__(self, link: Link, tasks: Tasks) -> None:
        self._link = link
        self._tasks = tasks
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        link.handle(Response, self._on_response)

    def serve(self, kind: type[F], answer: Callable[[F], Awaitable[object]]) -> None:
        async def respond(query: F, sender: str) -> None:
            self._link.send(sender, Response(query.id, msgpack.encode(await answer(query))))

        self._link.handle(kind, lambda query, sender: self._tasks.spawn(respond(query, sender)))

    async def ask(self, peers: Iterable[str], query: Frame, kind: type[T], seconds: float) -> dict[str, T]:
        """The answers of the peers that gave one in time. The query's own `id` is not used."""
        ids = {peer: new_id() for peer in peers}
        answers = {peer: asyncio.get_running_loop().create_future() for peer in ids}
        try:
            for peer, id in ids.items():
                self._waiting[id] = answers[peer]
                self._link.send(peer, replace(query, id=id))
            if answers:
                await asyncio.wait(answers.values(), timeout=seconds)
        finally:
            for id in ids.values():
                self._waiting.pop(id, None)
        return {peer: msgpack.decode(answer.result(), type=kind) for peer, answer in answers.items() if answer.done()}

    def _on_response(self, response: Response, sender: str) -> None:
        if waiting := self._waiting.pop(response.id, None):
            waiting.set_result(response.body)
