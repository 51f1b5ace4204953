"""Writes the params of a request to an upstream. Every piece is compact JSON, so they are joined as bytes."""

from mcpyard.services.protocol.raw import with_member
from mcpyard.services.protocol.revisions import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    IDENTITY,
    LOG_LEVEL,
    MODERN,
    PROTOCOL_VERSION,
)

_ENVELOPE = f'"{MODERN}","{CLIENT_CAPABILITIES}":%b,"{CLIENT_INFO}":%b'.encode()


def with_envelope(meta: bytes, capabilities: bytes, client_info: bytes | None, log_level: str | None) -> bytes:
    meta = with_member(meta, PROTOCOL_VERSION.encode(), _ENVELOPE % (capabilities, client_info or IDENTITY))
    return with_member(meta, LOG_LEVEL.encode(), b'"%b"' % log_level.encode()) if log_level else meta


def params(own: bytes, meta: bytes, progress_token: int | None) -> bytes:
    if progress_token is not None:
        meta = with_member(meta, b"progressToken", b"%d" % progress_token)
    return with_member(own, b"_meta", meta) if len(meta) > 2 else own
