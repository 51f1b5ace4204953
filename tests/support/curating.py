"""Shortcuts for bundles and composites."""

from tests.support.waiting import unique


def bundle(yard, *tools, composites=(), **fields):
    """Sets a bundle of `(client, tool)` and `(client, tool, alias)`, and returns its name."""
    members = [dict(zip(("client", "tool", "as"), tool, strict=False)) for tool in tools]
    definition = {"name": unique("bundle"), "tools": members, "composites": composites} | fields
    yard.sys("set_bundle", **definition)
    return definition["name"]


def recipe(*steps, **fields):
    """The arguments of `sys_set_composite`, for steps of `(id, client, tool, arguments?)`."""
    specs = [dict(zip(("id", "client", "tool", "arguments"), step, strict=False)) for step in steps]
    return {"name": unique("macro"), "description": "A macro.", "input_schema": {}, "steps": specs} | fields


def guest(yard, name, key=None, **options):
    """A caller of the bundle, with a new key that has the fields in `key`. Its `key_id` is that key's."""
    minted = yard.mint(bundles=[name], **(key or {}))
    caller = yard.connect(f"/mcp-custom/{name}", minted["key"], **options)
    caller.key_id = minted["id"]
    return caller


def is_unknown(caller, tool):
    """Whether the tool is neither listed nor callable."""
    return tool not in caller.tools() and caller.rpc("tools/call", {"name": tool})["error"]["code"] == -32602


def delivered(yard, client):
    """The tools that the puppet has been asked to run."""
    received = yard.caller(client).data("report")["received"]
    return [message["name"] for message in received if message["method"] == "tools/call"][:-1]
