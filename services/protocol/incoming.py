"""Reads what an upstream says, as leniently as is safe: a response that is missed leaves its call waiting."""

import codecs

from msgspec import Raw, json

from mcpyard.services.protocol import raw, rpc
from mcpyard.services.protocol.rpc import Message

MAX_DEPTH = 800  # near 1,000 a parser fails or not by how deep its own stack is, and so in one worker but not another

_decode_batch = json.Decoder(list[Message]).decode


def messages_in(data: bytes) -> list[Message]:
    """One, or those of a batch, which 2025-03-26 allows. None if it is not JSON-RPC."""
    if raw.deeper_than(data, MAX_DEPTH):
        return []
    try:
        data.isascii() or data.decode()  # the parser does not look inside the strings that it only passes on
        return [rpc.decode(data)]
    except ValueError:
        return _after_repair(data) if b'"jsonrpc"' in data else []


def number(id: Raw | None) -> int | None:
    """Some servers give an id back as a string, and some as a float."""
    digits = bytes(id or b"").strip(b'"').removesuffix(b".0")
    return int(digits) if digits.isdigit() and len(digits) < 20 else None


def _after_repair(data: bytes) -> list[Message]:
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        if data.startswith(b"["):
            return _decode_batch(raw.repaired(data))
        return [rpc.decode(raw.repaired(data))] if data.startswith(b"{") else []
    except (ValueError, RecursionError):
        return []
