"""What `mcpyard status` shows."""

from concurrent.futures import ThreadPoolExecutor

from mcpyard.services.cli.admin import results, terminal
from mcpyard.services.cli.admin.results import Item
from mcpyard.services.cli.admin.terminal import say
from mcpyard.services.cli.remote import Remote

_ASKED_AT_ONCE = 8


def show(remote: Remote, *, as_json: bool) -> bool:
    """Returns whether the gateway can serve calls."""
    status = {"url": remote.url, **remote.readiness()}
    if status.get("ready") and remote.token is not None:
        status |= _inventory(remote)
    (terminal.show_json if as_json else _describe)(status)
    return bool(status.get("ready") and status.get("invokers"))


def _inventory(remote: Remote) -> Item:
    def accounts(client: Item) -> list[Item]:
        health = remote.command("sys_get_client", name=client["name"])["health"]
        off = {} if client["enabled"] else {"state": "disabled"}
        fields = ("account", "state", "tools", "breaker", "problem")
        return [{"client": client["name"]} | {field: entry[field] for field in fields} | off for entry in health]

    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        health = [entry for entries in pool.map(accounts, remote.items("sys_list_clients")) for entry in entries]
    keys = [key for key in remote.items("sys_list_keys") if results.state_of(key) == "live"]
    return {"live_keys": len(keys), "bundles": [b["name"] for b in remote.items("sys_list_bundles")], "health": health}


def _describe(status: Item) -> None:
    results.show("status", status)
    if status.get("ready") and not status.get("invokers"):
        say("\nNo invoker is running, so no call can be served. Start one with `mcpyard invoker`.", "red")
    elif status.get("health") == []:
        say("\nThere are no clients yet. Add one with `mcpyard client add`, or `mcpyard apply` a host's mcp.json.")
    elif status.get("ready") and "health" not in status:
        say("\nSet MCPYARD_ADMIN_TOKEN to see the clients too.")
