"""A bundle is a curated set of tools and composites behind one URL."""

from msgspec import field

from mcpyard.events.aggregate import Aggregate, Event, Value, event

EVERY_TOOL = "*"


class Member(Value, frozen=True, kw_only=True):
    client: str
    tool: str
    alias: str | None = field(default=None, name="as")


class Contents(Value, frozen=True, kw_only=True):
    description: str = ""
    tools: tuple[Member, ...] = ()
    composites: tuple[str, ...] = ()


class Bundle(Aggregate):
    KIND = "bundle"

    def clear(self) -> None:
        self.contents: Contents | None = None

    def set(self, contents: Contents) -> None:
        if contents != self.contents:
            self.record(BundleSet, contents=contents)

    def delete(self) -> None:
        self.record(BundleDeleted)


@event("bundle.set")
class BundleSet(Event):
    contents: Contents

    def apply(self, bundle: Bundle) -> None:
        bundle.contents = self.contents


@event("bundle.deleted")
class BundleDeleted(Event):
    def apply(self, bundle: Bundle) -> None:
        bundle.clear()
