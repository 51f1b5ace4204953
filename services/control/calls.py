"""The call log as people read it: each call with its outcome."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Self

from msgspec import Struct

from mcpyard.events.records import AnyRecord, Batch, Denied, Ended, Refused, Started
from mcpyard.projections.keys import PRINCIPAL_PREFIX
from mcpyard.services.control.fields import KeyId, Name, about
from mcpyard.services.control.paging import Listing, Page

if TYPE_CHECKING:
    from mcpyard.services.control.control import Context

WINDOW = 200  # batches read at a time


class CallItem(Struct, kw_only=True):
    id: str
    parent: str | None = None
    at: datetime
    principal: str
    key: str | None
    endpoint: str
    method: str
    client: str | None = None
    account: str | None = None
    tool: str | None
    position: int
    outcome: str
    code: str | None
    duration_ms: float | None = None
    digest: str | None = None

    @classmethod
    def of(cls, record: Started | Denied | Refused, ended: Ended | None) -> Self:
        key = record.principal.removeprefix(PRINCIPAL_PREFIX) if record.principal.startswith(PRINCIPAL_PREFIX) else None
        item = cls(
            id=record.id,
            at=record.at,
            principal=record.principal,
            key=key,
            endpoint=record.endpoint,
            method="control",
            tool=None,
            position=record.position,
            outcome="unknown" if isinstance(record, Started) else "denied",
            code=None if isinstance(record, Started) else record.code,
        )
        if isinstance(record, Refused):
            item.tool = record.command and f"sys_{record.command}"
        else:
            item.parent, item.method, item.digest = record.parent, record.method, record.digest
            item.client, item.account, item.tool = record.client, record.account, record.tool or record.name
        if ended is not None:
            item.outcome, item.code, item.duration_ms = ended.outcome, ended.code, ended.duration_ms
        return item


class CallsTail(Listing, kw_only=True):
    """Show the newest calls and denials, oldest first: who called what, as which account, and how it ended. A call
    that is still running reads `unknown`.
    """

    key: KeyId | None = None
    client: Annotated[Name, about("Only the calls to this client.")] | None = None

    async def run(self, context: "Context") -> Page[CallItem]:
        stream = context.node.store.calls
        extent = (await stream.info()).state
        last = extent.last_seq
        items: list[CallItem] = []
        endings: dict[str, Ended] = {}
        while last >= max(1, extent.first_seq) and len(items) < self.limit:
            first = max(extent.first_seq, last - WINDOW + 1, 1)
            async with contextlib.aclosing(stream.read(first, last)) as batches:
                records = [record async for stored in batches for record in Batch.decode(stored.data).records]
            items += filter(self._wanted, _newest_first(records, endings))
            last = first - 1
        return Page(items[: self.limit][::-1])

    def _wanted(self, item: CallItem) -> bool:
        return self.key in (None, item.key) and self.client in (None, item.client)


def _newest_first(records: list[AnyRecord], endings: dict[str, Ended]) -> Iterator[CallItem]:
    for record in reversed(records):
        if isinstance(record, Ended):
            endings[record.id] = record
        elif isinstance(record, Started | Denied | Refused):
            yield CallItem.of(record, endings.pop(record.id, None))
