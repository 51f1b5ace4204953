"""Reads what an upstream says, as leniently as is safe: a response that is missed leaves its call waiting."""

import codecs

from msgspec import Raw, json

from mcpyard.services.protocol import raw, rpc
from mcpyard.services.protocol.rpc import Message

SPARE_LEVELS = 200

_decode_batch = json.Decoder(list[Message]).decode
_skim = json.Decoder(Raw).decode


def messages_in(data: bytes) -> list[Message]:
    """One, or those of a batch, which 2025-03-26 allows. Empty if it is not JSON-RPC."""
    try:
        data.isascii() or data.decode()  # the parser does not look inside the strings that it only passes on
        return [rpc.decode(_shallow_enough(data))]
    except RecursionError:
        return []
    except ValueError:
        return _after_repair(data) if b'"jsonrpc"' in data else []


def number(id: Raw | None) -> int | None:
    """Some servers give an id back as a string, and some as a float."""
    digits = bytes(id or b"").strip(b'"').removesuffix(b".0")
    return int(digits) if digits.isdigit() and len(digits) < 20 else None


def _shallow_enough(data: bytes) -> bytes:
    """How deep a parser can go depends on its stack, so what only just parses here might not in a gateway.

    A trial with levels to spare raises the RecursionError now, and costs far less than counting brackets.
    """
    if len(data) > 4 * SPARE_LEVELS:
        _skim(b"".join((b"[" * SPARE_LEVELS, data, b"]" * SPARE_LEVELS)))
    return data


def _after_repair(data: bytes) -> list[Message]:
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        if data.startswith(b"["):
            return _decode_batch(_shallow_enough(raw.repaired(data)))
        return [rpc.decode(_shallow_enough(raw.repaired(data)))] if data.startswith(b"{") else []
    except (ValueError, RecursionError):
        return []
