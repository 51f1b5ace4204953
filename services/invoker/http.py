"""An upstream behind Streamable HTTP, in either era.

All accounts share one pool of connections. Nothing of an account stays on a connection: its credential goes with
each request, no cookie is kept, and no redirect is followed.
"""

import asyncio
import contextlib
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx2

from mcpyard.events.refusal import Code, Refusal
from mcpyard.services.invoker import http_headers
from mcpyard.services.invoker.launch import Launch
from mcpyard.services.invoker.upstream import Listener, NotDelivered, Outgoing, StartFailed, too_large
from mcpyard.services.protocol import raw, sse
from mcpyard.services.protocol.lines import MAX_MESSAGE
from mcpyard.services.protocol.revisions import MODERN
from mcpyard.services.protocol.rpc import Reply
from mcpyard.services.tasks import Tasks

CONNECT_SECONDS = 10
NOTICE_SECONDS = 10  # for a message that gets no response
KEEP_ALIVE_SECONDS = 2  # less than servers allow, so that no call goes out on a connection that is just closing
SESSION = "mcp-session-id"

_NEVER_LEFT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)
_FIXES = {
    401: "Check the account's credential.",
    403: "Check the account's credential.",
    404: "Check the client's url.",
    405: "Check the client's url: it must be a Streamable HTTP endpoint, not an SSE one.",
    429: "Try again later.",
}


class Pool:
    def __init__(self) -> None:
        self._client = httpx2.AsyncClient(
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=100, keepalive_expiry=KEEP_ALIVE_SECONDS
            ),
        )

    async def connect(self, launch: Launch, listener: Listener) -> "Remote":
        return Remote(self._client, launch, listener)

    async def close(self) -> None:
        await self._client.aclose()


class Remote:
    pid: int | None = None

    def __init__(self, client: httpx2.AsyncClient, launch: Launch, listener: Listener) -> None:
        try:
            self._url = httpx2.URL(launch.url())
        except httpx2.InvalidURL:
            raise StartFailed("The client's url is not a valid address. Correct it with sys_update_client.") from None
        self._client = client
        self._launch = launch
        self._listener = listener
        self._headers = http_headers.of_account(launch)
        self._tasks = Tasks()
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._initialized: asyncio.Task[None] | None = None
        self._last_error = ""

    def send(self, message: Outgoing) -> None:
        if message.id is not None:
            self._requests[message.id] = self._tasks.spawn(self._request(message, message.id))
        elif message.method == "notifications/initialized":
            self._headers |= http_headers.of_message(message)
            self._initialized = self._tasks.spawn(self._tell(message))
            self._tasks.spawn(self._listen())
        elif message.revision != MODERN:  # there, closing its stream is what cancels a request
            self._tasks.spawn(self._tell(message))

    def abandon(self, id: int) -> None:
        if request := self._requests.pop(id, None):
            request.cancel()

    def last_words(self) -> str:
        return self._launch.masked(self._last_error)[-2000:]

    async def close(self, *, at_once: bool = False) -> None:
        await self._tasks.close()
        if SESSION in self._headers and not at_once:
            with contextlib.suppress(httpx2.HTTPError, TimeoutError):
                async with asyncio.timeout(2), self._client.stream("DELETE", self._url, headers=self._headers):
                    pass

    async def _request(self, message: Outgoing, id: int) -> None:
        try:
            if self._initialized is not None and not self._initialized.done():
                await asyncio.wait([self._initialized])
            await self._exchange(message, id)
            raise _unknown("ended its response with no result")  # which counts only if none came
        except Refusal as refusal:
            self._listener.failed(id, refusal)
        except sse.TooLarge:
            self._listener.failed(id, too_large())
        except httpx2.HTTPError as error:
            self._listener.failed(id, _unknown(f"broke off ({type(error).__name__})"))
        finally:
            self._requests.pop(id, None)

    async def _exchange(self, message: Outgoing, id: int) -> None:
        events, headers = sse.Events(), self._headers | http_headers.of_message(message)
        try:
            async with self._client.stream("POST", self._url, content=message.body, headers=headers) as response:
                if not response.is_success:
                    await self._on_error_status(response, id)
                    return
                if message.method == "initialize" and SESSION in response.headers:
                    self._headers[SESSION] = response.headers[SESSION]
                await self._read(response, events, id)
        except _NEVER_LEFT as error:
            self._last_error = f"The last error: {error}"
            raise NotDelivered(f"The upstream cannot be reached ({type(error).__name__}); nothing was sent.") from None
        # A legacy server may end the stream early, and expect the client to come back for the rest.
        while events.last_id and message.revision != MODERN and self._listener.awaits(id):
            await asyncio.sleep(events.pause_seconds)
            if await self._resume(events, id) != 200:
                break

    async def _on_error_status(self, response: httpx2.Response, id: int) -> None:
        status, body = response.status_code, await _body(response)
        self._last_error = f"Its last answer: HTTP {status} {body.decode(errors='replace')[:100_000]}"
        if self._is_forgotten(status, body):
            self._listener.expired()
            raise NotDelivered("The upstream has forgotten its session; nothing was sent. Try again.", retry=True)
        error = raw.object_or_empty(body).get("error")
        if status not in (401, 403, 429) and "code" in raw.object_or_empty(error):
            self._listener.received(Reply(error=bytes(error or b"")).to(b"%d" % id))  # its own id may be null
        elif status >= 500:
            raise _unknown(f"answered HTTP {status}")
        else:
            fix = "Redirects are not followed: give the final url." if status < 400 else _FIXES.get(status, "")
            raise NotDelivered(f"The upstream refused the request with HTTP {status}. {fix}".strip())

    def _is_forgotten(self, status: int, body: bytes) -> bool:
        """The specification says 404. Many servers say 400, with a word about the session."""
        return SESSION in self._headers and (status == 404 or (status == 400 and b"session" in body.lower()))

    async def _read(self, response: httpx2.Response, events: sse.Events, id: int | None) -> None:
        if "text/event-stream" not in response.headers.get("content-type", "").lower():
            self._listener.received(await _body(response), id)
            return
        events.restart()
        async for chunk in response.aiter_bytes():
            for data in events.feed(chunk):
                self._listener.received(data, id)
            if id is not None and not self._listener.awaits(id):
                # Reading to the end keeps the connection for the next call, but a server may never end it.
                asyncio.get_running_loop().call_later(1, self.abandon, id)

    async def _resume(self, events: sse.Events, id: int | None) -> int:
        headers = httpx2.Headers(self._headers | {"accept": "text/event-stream"})
        if events.last_id:
            headers["last-event-id"] = events.last_id.decode(errors="replace")
        async with self._client.stream("GET", self._url, headers=headers) as response:
            if response.status_code == 200:
                await self._read(response, events, id)
            return response.status_code

    async def _listen(self) -> None:
        """A legacy session's stream of what belongs to no request."""
        assert self._initialized is not None
        await asyncio.wait([self._initialized])
        events, served = sse.Events(), False
        while True:
            with contextlib.suppress(httpx2.HTTPError, sse.TooLarge):
                status = await self._resume(events, None)
                if 200 < status < 500 and status not in (409, 429):
                    break
                served |= status == 200
            await asyncio.sleep(max(1, events.pause_seconds))
        if served:  # or else it has no such stream
            self._listener.expired()

    async def _tell(self, message: Outgoing) -> None:
        headers = self._headers | http_headers.of_message(message)
        with contextlib.suppress(httpx2.HTTPError, sse.TooLarge, TimeoutError):
            async with (
                asyncio.timeout(NOTICE_SECONDS),
                self._client.stream("POST", self._url, content=message.body, headers=headers) as response,
            ):
                await _body(response)


async def _body(response: httpx2.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_MESSAGE:
            raise sse.TooLarge
    return bytes(body)


def _unknown(what: str) -> Refusal:
    return Refusal(Code.OUTCOME_UNKNOWN, f"The upstream {what}, and the call may have run. Check before you repeat it.")
