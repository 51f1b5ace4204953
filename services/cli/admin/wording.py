"""What the control plane's commands are called on the command line: a noun, and a verb made from the rest."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

EVERYTHING = "sys"
NOUNS: Mapping[str, str] = MappingProxyType(
    {
        "client": "Add, change and inspect upstream servers.",
        "account": "Set the identities that calls run as, and their secrets.",
        "tool": "List, hide, mark and approve a client's tools.",
        "key": "Mint, change and revoke callers' keys.",
        "bundle": "Curate sets of tools behind one URL.",
        "composite": "Define macros of tool calls.",
        "session": "List and close the live upstream sessions.",
        "access": "Ask who can call a tool, and why not.",
        "log": "Show the newest changes and calls, and count the calls.",
        EVERYTHING: "Every control-plane command, under its own name.",
    }
)


class Verb(NamedTuple):
    noun: str
    name: str
    fixed: Mapping[str, object] = MappingProxyType({})  # the arguments that the verb itself says
    summary: str | None = None


def _switch(noun: str, field: str, on: tuple[str, str], off: tuple[str, str]) -> tuple[Verb, Verb]:
    return Verb(noun, on[0], {field: True}, on[1]), Verb(noun, off[0], {field: False}, off[1])


_IRREGULAR: Mapping[str, tuple[Verb, ...]] = MappingProxyType(
    {
        "register_client": (Verb("client", "add"),),
        "get_client": (Verb("client", "show"),),
        "reset_circuit_breaker": (Verb("client", "reset-breaker"),),
        "set_client_enabled": _switch(
            "client", "enabled", ("enable", "Switch a client on."), ("disable", "Switch a client off, for everyone.")
        ),
        "set_tool_enabled": _switch(
            "tool", "enabled", ("enable", "Show a hidden tool again."), ("disable", "Hide a tool from every caller.")
        ),
        "set_tool_sensitive": _switch(
            "tool",
            "sensitive",
            ("mark-sensitive", "Make a tool need `__confirm`, or an elevated key."),
            ("unmark-sensitive", "Let a tool be called without `__confirm` again."),
        ),
        "who_can": (Verb("access", "who-can"),),
        "explain": (Verb("access", "explain"),),
        "metrics": (Verb("log", "metrics"),),
        "audit_tail": (Verb("log", "changes"),),
        "calls_tail": (Verb("log", "calls"),),
    }
)
_AT_THE_TOP: Mapping[str, str] = MappingProxyType(
    {"plan_config": "plan", "apply_config": "apply", "export_config": "export", "rollback": "rollback"}
)


def verbs(command: str) -> list[Verb]:
    """The usual one first. A command whose name has a noun in it needs no entry here."""
    words = command.split("_")
    regular = [
        Verb(word.removesuffix("s"), "-".join(other for other in words if other != word))
        for word in words
        if word.removesuffix("s") in NOUNS and len(words) > 1
    ]
    return [*_IRREGULAR.get(command, regular[:1]), Verb(EVERYTHING, "-".join(words))]


def translated(text: str) -> str:
    """A message or description with `mcpyard client list` where it says sys_list_clients."""

    def typed(found: re.Match[str]) -> str:
        verb = verbs(found[1])[0]
        return f"`mcpyard {_AT_THE_TOP.get(found[1]) or f'{verb.noun} {verb.name}'}`"

    return re.sub(r"(?<![\w'\"/])sys_([a-z]+(?:_[a-z]+)*)\b", typed, text)
