"""Shortcuts for tests of the whole protocol, which hide how the two eras say the same thing."""

from pathlib import Path

from tests.support.caller import MODERN

LIBRARIAN = Path(__file__).with_name("librarian.py")
RESERVED = "io.modelcontextprotocol/"
UPDATED = "notifications/resources/updated"
ALL_CAPABILITIES = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}

FORM = {"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": {"type": "object"}}}
VISIT = {"method": "elicitation/create", "params": {"mode": "url", "message": "Go", "url": "https://example.com/"}}
SAMPLE = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 5}}
ROOTS = {"method": "roots/list", "params": {}}


def librarian(deployment, era, *flags, **fields):
    """Registers a librarian that speaks `era`, and returns the client's name."""
    return deployment.register(args=["-S", str(LIBRARIAN), "--era", era, *map(str, flags)], **fields)


def says(word):
    """An `answer` for a caller, which tells who gave it and to what."""
    return lambda question: {"action": "accept", "content": {"by": word, "to": question["params"].get("message")}}


def tool_call(name, /, meta=None, **arguments):
    """A method and its params, for `Caller.send`, `rpc` or `result`."""
    return "tools/call", {"name": name, "arguments": arguments} | ({"_meta": meta} if meta else {})


def follow(caller, *uris):
    """The open stream of a caller that has subscribed to these resources and to every list."""
    if caller.era != MODERN:
        for uri in uris:
            assert caller.result("resources/subscribe", {"uri": uri}) == {}
    lists = dict.fromkeys(["toolsListChanged", "promptsListChanged", "resourcesListChanged"], True)
    return caller.listen(**lists, resourceSubscriptions=list(uris))


def at_level(caller, level):
    """Chooses a log level, and returns the `_meta` that calls need for it."""
    if caller.era == MODERN:
        return {f"{RESERVED}logLevel": level}
    assert caller.result("logging/setLevel", {"level": level}) == {}
    return {}


def heard(caller, method):
    return [message["params"] for message in caller.heard if message["method"] == method]


def cancel(caller, id, stream):
    if caller.era == MODERN:
        stream.close()
    else:
        assert caller.notify("notifications/cancelled", {"requestId": id}).status == 202


def cancellations(caller):
    """How many the upstream has received."""
    return sum(message["method"] == "notifications/cancelled" for message in caller.data("report")["received"])
