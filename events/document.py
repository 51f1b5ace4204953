"""A document is JSON that an upstream sent, such as a tool's definition. It is stored once, under its digest.

A commit has a size limit and a document has none, so a long one is stored in parts. Any writer can go on where
another stopped, since the digest fixes the text.
"""

import hashlib

from mcpyard.events.aggregate import Aggregate, Event, event


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Document(Aggregate):
    KIND = "document"

    def clear(self) -> None:
        self.length = 0

    def store(self, text: str, room: int) -> int:
        """Stores what is missing of `text`, up to `room` characters. Returns how many that was."""
        if part := text[self.length : self.length + room]:
            self.record(PartStored, text=part)
        return len(part)


@event("document.part_stored")
class PartStored(Event):
    text: str

    def apply(self, document: Document) -> None:
        document.length += len(self.text)
