"""The client read model. A view is never changed, only replaced, so whoever holds one holds a snapshot."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from mcpyard.events import client as events
from mcpyard.events.aggregate import Event
from mcpyard.events.client import DEFAULT_ACCOUNT, Account, Catalogue, Definition
from mcpyard.projections.names import bundled_name


class Tool(Struct, frozen=True, gc=False):
    name: str
    digest: str
    definition: bytes


class About(Struct, frozen=True, kw_only=True):
    """What an upstream says of itself when it starts."""

    modern: bool
    capabilities: dict[str, Any]
    info: Raw
    instructions: str | None = None


class CatalogueView(Struct, frozen=True):
    digests: Catalogue
    about: About
    tools: Mapping[str, Tool]


class ClientView(Struct, frozen=True, kw_only=True):
    name: str
    definition: Definition
    enabled: bool = True
    accounts: Mapping[str, Account] = {}
    catalogues: Mapping[str, CatalogueView] = {}
    disabled_tools: frozenset[str] = frozenset()
    sensitive_tools: frozenset[str] = frozenset()
    approved: frozenset[str] | None = None  # digests; None until there is a catalogue to hold the client to
    bundled: Mapping[str, str] = {}  # a name in bundles -> the tool that had it first

    def account(self, name: str) -> Account | None:
        """A client with no accounts at all runs as `default`, with no credential."""
        return self.accounts.get(name) if self.accounts or name != DEFAULT_ACCOUNT else NO_SECRETS

    def account_names(self) -> list[str]:
        return sorted(self.accounts) or [DEFAULT_ACCOUNT]

    def holds(self, tool: Tool) -> bool:
        return self.approved is not None and tool.digest not in self.approved

    def tools(self) -> Iterator[Tool]:
        """The tools of every account, so a name may come more than once."""
        for catalogue in self.catalogues.values():
            yield from catalogue.tools.values()


NO_SECRETS = Account()


class _Named(Struct):
    name: str


_NAME = msgspec.json.Decoder(_Named)
_ABOUT = msgspec.json.Decoder(About)


def evolve(client: ClientView, event: Event, documents: Mapping[str, bytes]) -> ClientView:
    match event:
        case events.ClientRedefined(definition=definition):
            return _pinned(replace(client, definition=definition))
        case events.ClientEnabledSet(enabled=enabled):
            return replace(client, enabled=enabled)
        case events.AccountSet(account=account, secrets=secrets):
            return _with_catalogues(replace(client, accounts={**client.accounts, account: secrets}), client.catalogues)
        case events.AccountDeleted(account=account):
            client = replace(client, accounts=_without(client.accounts, account))
            return _with_catalogues(client, _without(client.catalogues, account))
        case events.CatalogueRecorded(account=account, catalogue=catalogue):
            return _pinned(_with_catalogues(client, {**client.catalogues, account: _read(catalogue, documents)}))
        case events.ToolEnabledSet(tool=tool, enabled=enabled):
            return replace(client, disabled_tools=_marked(client.disabled_tools, tool, not enabled))
        case events.ToolSensitiveSet(tool=tool, sensitive=sensitive):
            return replace(client, sensitive_tools=_marked(client.sensitive_tools, tool, sensitive))
        case events.ToolsApproved(digests=digests):
            return replace(client, approved=digests.union(client.approved or ()))
    raise AssertionError(f"no read model takes {event.TOPIC}")


def _read(catalogue: Catalogue, documents: Mapping[str, bytes]) -> CatalogueView:
    tools = (Tool(_NAME.decode(documents[digest]).name, digest, documents[digest]) for digest in catalogue.tools)
    return CatalogueView(catalogue, _ABOUT.decode(documents[catalogue.about]), {tool.name: tool for tool in tools})


def _pinned(client: ClientView) -> ClientView:
    """Under `hold`, trusts what the client offers at first, or at the switch. Another account is no new start."""
    if client.definition.on_change == "follow":
        return replace(client, approved=None)
    if client.approved is None and client.catalogues:
        return replace(client, approved=frozenset(tool.digest for tool in client.tools()))
    return client


def _with_catalogues(client: ClientView, catalogues: Mapping[str, CatalogueView]) -> ClientView:
    kept = {account: catalogue for account, catalogue in catalogues.items() if client.account(account) is not None}
    offered = dict.fromkeys(tool for catalogue in kept.values() for tool in catalogue.tools)
    bundled = {name: tool for name, tool in client.bundled.items() if tool in offered}
    named = set(bundled.values())
    for tool in offered:
        if tool not in named:
            bundled.setdefault(bundled_name(client.name, tool), tool)
    return replace(client, catalogues=kept, bundled=bundled)


def _without(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}


def _marked(tools: frozenset[str], tool: str, marked: bool) -> frozenset[str]:
    return tools | {tool} if marked else tools - {tool}
