"""The event log in memory, as an eventsourcing application.

`save` only stages. What is staged counts once the shell has appended it to the real log and `accept` has brought
it back, so a command that is cancelled or loses a race leaves no trace here.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar, cast
from uuid import UUID

from eventsourcing.application import Application, project_aggregate
from eventsourcing.domain import DomainEventProtocol
from eventsourcing.persistence import AggregateRecorder, ApplicationRecorder, Mapper, StoredEvent
from eventsourcing.utils import Environment, EnvType
from msgspec import Raw

from mcpyard.events.aggregate import Aggregate, Event
from mcpyard.events.commit import Chain, Commit, Entry

A = TypeVar("A", bound=Aggregate)


class Dated(StoredEvent):
    """A stored event with the time of its commit."""

    at: datetime

    @classmethod
    def of(cls, entry: Entry, at: datetime) -> "Dated":
        stored = cls(entry.aggregate, entry.version, entry.topic, bytes(entry.data))
        stored.at = at
        return stored

    def entry(self) -> Entry:
        return Entry(self.topic, str(self.originator_id), self.originator_version, Raw(self.state))


class TopicMapper(Mapper[str]):
    """Maps by the table of topics alone, so nothing in the log can name a class to import."""

    def to_stored_event(self, domain_event: DomainEventProtocol[str]) -> StoredEvent:
        event = cast(Event, domain_event)
        return Dated.of(Entry.of(event), event.timestamp)

    def to_domain_event(self, stored_event: StoredEvent) -> DomainEventProtocol[str]:
        stored = cast(Dated, stored_event)
        return stored.entry().event(stored.at)


class Mirror(AggregateRecorder):
    """Keeps each commit as its stored bytes, and each aggregate's entries as views of those."""

    def __init__(self) -> None:
        self.commits: list[bytes] = []
        self.staged: list[Entry] = []
        self._entries: defaultdict[str, list[tuple[Entry, datetime]]] = defaultdict(list)

    def add(self, stored: bytes, commit: Commit) -> None:
        self.commits.append(stored)
        for entry in commit.events:
            self._entries[entry.aggregate].append((entry, commit.at))

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        self.staged += [cast(Dated, stored).entry() for stored in stored_events]

    def select_events(self, originator_id: UUID | str, **bounds: Any) -> Sequence[StoredEvent]:
        assert not any(bounds.values()), "aggregates are always loaded whole"
        return [Dated.of(entry, at) for entry, at in self._entries.get(str(originator_id), ())]


class Ledger(Application[str]):
    def __init__(self) -> None:
        self.chain = Chain()
        self._mirror = Mirror()
        super().__init__()

    def construct_env(self, name: str, env: EnvType | None = None) -> Environment:
        return Environment(name, {})  # the default would let the process's variables choose another store

    def construct_mapper(self) -> Mapper[str]:
        return TopicMapper(self.construct_transcoder())

    def construct_recorder(self) -> ApplicationRecorder:
        return cast(ApplicationRecorder, self._mirror)  # nothing reads its notifications

    @property
    def commits(self) -> Sequence[bytes]:
        """The stored bytes of every commit; position 1 is at index 0."""
        return self._mirror.commits

    def accept(self, stored: bytes) -> tuple[Commit, list[Event]]:
        commit, events = self.chain.extend(stored)
        self._mirror.add(stored, commit)
        return commit, events

    def load(self, kind: type[A], name: str, now: datetime) -> A:
        blank = kind.blank(name, now)

        def from_blank(_: A | None, events: Iterable[DomainEventProtocol[str]]) -> A | None:
            return project_aggregate(blank, events)

        return self.repository.get(blank.id, projector_func=from_blank)

    def stage(self, aggregates: Iterable[Aggregate]) -> list[Entry]:
        """Takes the events that the aggregates have recorded."""
        self.save(*aggregates)
        staged, self._mirror.staged = self._mirror.staged, []
        return staged
