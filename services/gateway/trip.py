"""One trip of a request to the invoker and back, with all that reaches the caller on the way."""

from functools import partial

from msgspec import Raw

from mcpyard.events.refusal import Code, Refusal
from mcpyard.services.bus.callers import Callers
from mcpyard.services.bus.connection import BusError
from mcpyard.services.bus.dispatch import Flight
from mcpyard.services.bus.frames import Answer, Asked, Call, Done, Failed, Note, Resume
from mcpyard.services.gateway.asking import Asking
from mcpyard.services.gateway.exchange import Exchange, Withdrawn
from mcpyard.services.gateway.gate import Gate
from mcpyard.services.protocol import raw, rpc
from mcpyard.services.protocol.questions import Question
from mcpyard.services.protocol.results import drop_our_meta
from mcpyard.services.protocol.revisions import PROGRESS_TOKEN, reaches
from mcpyard.services.protocol.rpc import Reply, RpcError

_PARKED_AND_LOST = "The invoker was lost while the call waited for this answer. Check its effect before you repeat it."


class Trips:
    def __init__(self, gate: Gate, asking: Asking, callers: Callers) -> None:
        self._gate = gate
        self._asking = asking
        self._callers = callers

    async def follow(self, exchange: Exchange, flight: Flight, *, ask: bool) -> Done | Asked:
        """Returns the last frame. With `ask`, questions go to the caller's stream; without, the first ends the trip."""
        asked: list[str] = []
        level: str | None = None
        try:
            while True:
                frame = await flight.next()
                if isinstance(frame, Done):
                    return frame
                if isinstance(frame, Failed):
                    raise await self._failure(flight, frame)
                if isinstance(frame, Note):
                    if frame.method == "notifications/message":
                        level = level or await self._log_level(exchange)
                    await self._pass_on(exchange, frame, level)
                elif ask:
                    asked.append(frame.question)
                    await self._ask(exchange, flight, frame)
                else:
                    return frame
        finally:
            self._asking.drop(asked)

    async def _failure(self, flight: Flight, failed: Failed) -> Exception:
        if failed.code == Code.CANCELLED:
            return Withdrawn()
        if isinstance(flight.work, Resume) and failed.code == Code.UNAVAILABLE:
            return Refusal(Code.OUTCOME_UNKNOWN, _PARKED_AND_LOST)
        if not failed.recorded and failed.code != Code.OUTCOME_UNKNOWN and isinstance(flight.work, Call):
            await self._gate.record_undelivered(flight.work, failed.code)
        return Refusal(failed.code, failed.message)

    async def _log_level(self, exchange: Exchange) -> str:
        """Looked up only when there is a line to judge, so that an ordinary call costs no read."""
        try:
            return (await self._callers.get(exchange.caller.session)).log_level
        except BusError:
            return "emergency"

    async def _pass_on(self, exchange: Exchange, note: Note, level: str | None) -> None:
        params = raw.members(note.params)
        if note.method == "notifications/progress":
            params[PROGRESS_TOKEN] = exchange.request.meta[PROGRESS_TOKEN]
        elif note.method == "notifications/cancelled":
            params["requestId"] = raw.raw(self._asking.id_of(raw.string(params["requestId"]) or ""))
        elif note.method == "notifications/message" and not reaches(raw.string(params.get("level")), level):
            return
        drop_our_meta(params)
        await exchange.responder.emit(rpc.notification(note.method, raw.encode(params)))

    async def _ask(self, exchange: Exchange, flight: Flight, asked: Asked) -> None:
        answer = partial(_answer, flight, asked)
        if exchange.responder.can_stream:
            await self._asking.put(exchange, asked.question, Question(asked.method, Raw(asked.params)), answer)
        else:
            answer(RpcError(rpc.INVALID_REQUEST, "This caller accepts no stream, so it cannot be asked.").reply())


def _answer(flight: Flight, asked: Asked, reply: Reply) -> None:
    flight.send(Answer(asked.id, asked.question, reply))
