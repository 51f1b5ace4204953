"""All that was configured at one moment, with nothing sealed or hashed in it."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict

from mcpyard.projections.clients import ClientView
from mcpyard.projections.composites import CompositeView
from mcpyard.projections.keys import KeyView
from mcpyard.projections.reach import Moment, endpoints_of


class Line(Struct):
    kind: str
    name: str
    status: str
    detail: str


def document(moment: Moment) -> dict[str, Any]:
    state = moment.state
    return {
        "position": state.position,
        "at": moment.at,
        "clients": [_client(view) for _, view in sorted(state.clients.items())],
        "bundles": [{"name": name} | asdict(view.contents) for name, view in sorted(state.bundles.items())],
        "composites": [_composite(view) for _, view in sorted(state.composites.items())],
        "keys": [_key(view, moment) for view in state.keys.values()],
    }


def lines(moment: Moment) -> Iterator[Line]:
    state = moment.state
    for name, client in sorted(state.clients.items()):
        fields, definition = _client(client), client.definition
        marked = _named(
            {kind: fields[kind] for kind in ("accounts", "disabled_tools", "sensitive_tools", "held_tools")}
        )
        upstream = definition.url or " ".join([definition.command or "", *definition.args])
        yield Line("client", name, "enabled" if client.enabled else "disabled", "; ".join([upstream, *marked]))
    for name, bundle in sorted(state.bundles.items()):
        tools = [f"{member.client}/{member.tool}" for member in bundle.contents.tools]
        yield Line("bundle", name, "", ", ".join([*tools, *bundle.contents.composites]))
    for name, composite in sorted(state.composites.items()):
        yield Line("composite", name, "", ", ".join(f"{step.client}/{step.tool}" for step in composite.recipe.steps))
    for key in state.keys.values():
        grant = key.grant
        accounts = [f"{client} as {account}" for client, account in grant.accounts.items()]
        powers = [power for power in (grant.role, grant.elevated and "elevated", grant.exec and "exec") if power]
        details = _named({"id": [key.id], "endpoints": endpoints_of(key), "accounts": accounts, "powers": powers})
        yield Line("key", grant.label, _status(key, moment), "; ".join(details))


def _client(client: ClientView) -> dict[str, Any]:
    return {
        "name": client.name,
        "enabled": client.enabled,
        **asdict(client.definition),
        "accounts": sorted(client.accounts),
        "tools": {account: list(catalogue.tools) for account, catalogue in client.catalogues.items()},
        "disabled_tools": sorted(client.disabled_tools),
        "sensitive_tools": sorted(client.sensitive_tools),
        "held_tools": sorted({tool.name for tool in client.tools() if client.holds(tool)}),
    }


def _composite(composite: CompositeView) -> dict[str, Any]:
    recipe = composite.recipe
    return {
        "name": composite.name,
        "description": recipe.description,
        "input_schema": json.decode(recipe.input_schema),
        "steps": [asdict(step) | {"arguments": json.decode(step.arguments)} for step in recipe.steps],
    }


def _key(key: KeyView, moment: Moment) -> dict[str, Any]:
    granted = {"clients": sorted(key.grant.clients), "bundles": sorted(key.grant.bundles)}
    return {"id": key.id, **asdict(key.grant), **granted, "minted_at": key.minted_at, "status": _status(key, moment)}


def _status(key: KeyView, moment: Moment) -> str:
    return "revoked" if key.revoked else "live" if key.live(moment.at) else "expired"


def _named(lists: dict[str, list[str]]) -> list[str]:
    return [f"{name.replace('_', ' ')}: {', '.join(items)}" for name, items in lists.items() if items]
