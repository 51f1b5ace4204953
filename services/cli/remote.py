"""A running gateway, as the command line talks to it. Standard library only, which keeps `up` small."""

import json
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from mcpyard.services.cli.errors import CommandError

_REVISION = "2026-07-28"
_ENVELOPE = {"io.modelcontextprotocol/protocolVersion": _REVISION, "io.modelcontextprotocol/clientCapabilities": {}}
_COMMAND_SECONDS = 180  # registering a client waits for the upstream's start


class RefusedError(CommandError):
    """The control plane refused a command, with one of its error codes."""

    def __init__(self, message: str, code: str | None) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Remote:
    url: str
    token: str = field(repr=False)

    def can_serve_calls(self) -> bool:
        """Whether the gateway is current with the log and has an invoker to send calls to."""
        try:
            status, answer = self._request("GET", "/readyz", None, {}, seconds=1)
        except CommandError:
            return False
        return status == 200 and bool(answer.get("invokers"))

    def command(self, tool: str, /, **arguments: object) -> dict[str, Any]:
        """Calls a `sys_*` tool and returns its structured result."""
        params = {"name": tool, "arguments": arguments, "_meta": _ENVELOPE}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        status, answer = self._request("POST", "/mcp", body, self._headers(tool), seconds=_COMMAND_SECONDS)
        if "result" not in answer:
            raise CommandError(f"The gateway at {self.url} answered {tool} with HTTP {status}: {json.dumps(answer)}")
        result = answer["result"]
        if result.get("isError"):
            raise RefusedError(result["content"][0]["text"], result.get("_meta", {}).get("mcpyard/error"))
        return dict(result["structuredContent"])

    def _headers(self, tool: str) -> dict[str, str]:
        return {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
            "Accept": "application/json",
            "MCP-Protocol-Version": _REVISION,
            "Mcp-Method": "tools/call",
            "Mcp-Name": tool,
        }

    def _request(
        self, method: str, path: str, body: str | None, headers: dict[str, str], *, seconds: float
    ) -> tuple[int, dict[str, Any]]:
        url = urlsplit(self.url)
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=seconds)) as connection:
                connection.request(method, url.path.rstrip("/") + path, body, headers)
                response = connection.getresponse()
                return response.status, json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            raise CommandError(f"No gateway answers at {self.url} ({error}). Is it running?") from None
