"""All the read models, at one position of the event log."""

from collections.abc import Container, Iterable, Iterator

from mcpyard.events.aggregate import Event
from mcpyard.events.bundle import BundleDeleted, BundleSet
from mcpyard.events.client import ClientDeleted, ClientRegistered
from mcpyard.events.composite import CompositeDeleted, CompositeSet
from mcpyard.events.document import PartStored
from mcpyard.events.key import KeyMinted, KeyRevoked, KeyUpdated
from mcpyard.projections import clients
from mcpyard.projections.bundles import BundleView
from mcpyard.projections.clients import ClientView
from mcpyard.projections.composites import CompositeView
from mcpyard.projections.keys import Keys


class State:
    def __init__(self, source: "State | None" = None) -> None:
        """An empty state, or a copy of `source`. Views are immutable, so a copy shares them."""
        self.position: int = source.position if source else 0
        self.clients: dict[str, ClientView] = dict(source.clients) if source else {}
        self.bundles: dict[str, BundleView] = dict(source.bundles) if source else {}
        self.composites: dict[str, CompositeView] = dict(source.composites) if source else {}
        self.documents: dict[str, bytes] = dict(source.documents) if source else {}
        self.keys: Keys = Keys(source.keys if source else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and vars(self) == vars(other)

    def clients_of(self, bundle: BundleView) -> list[ClientView]:
        """The clients that a bundle reaches, through its composites too."""
        names = [member.client for member in bundle.contents.tools]
        names += [step.client for name in bundle.contents.composites for step in self.composites[name].recipe.steps]
        return [self.clients[name] for name in dict.fromkeys(names)]

    def apply(self, position: int, events: Iterable[Event]) -> None:
        """Raises KeyError or ValueError for an event that no command would have written after those before it."""
        for event in events:
            self._apply(event)
        self.position = position

    def _clients_in_use(self) -> Iterator[str]:
        yield from (member.client for bundle in self.bundles.values() for member in bundle.contents.tools)
        yield from (step.client for composite in self.composites.values() for step in composite.recipe.steps)

    def _apply(self, event: Event) -> None:
        name = event.name
        match event:
            case KeyMinted() | KeyUpdated() | KeyRevoked():
                self.keys.apply(event)
            case PartStored(text=text):
                self.documents[name] = self.documents.get(name, b"") + text.encode()
            case BundleSet(contents=contents):
                _require(self.clients, (member.client for member in contents.tools))
                _require(self.composites, contents.composites)
                self.bundles[name] = BundleView.of(name, contents)
            case BundleDeleted():
                del self.bundles[name]
            case CompositeSet(recipe=recipe):
                _require(self.clients, (step.client for step in recipe.steps))
                self.composites[name] = CompositeView.of(name, recipe)
            case CompositeDeleted():
                _require_unused(name, (used for bundle in self.bundles.values() for used in bundle.composites))
                del self.composites[name]
            case ClientRegistered(definition=definition):
                self.clients[name] = ClientView(name=name, definition=definition)
            case ClientDeleted():
                _require_unused(name, self._clients_in_use())
                del self.clients[name]
            case _:
                self.clients[name] = clients.evolve(self.clients[name], event, self.documents)


def _require(known: Container[str], names: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise KeyError(name)


def _require_unused(name: str, used: Iterable[str]) -> None:
    if name in used:
        raise ValueError(f"{name!r} is still in use")
