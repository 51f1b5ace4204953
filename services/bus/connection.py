"""The connection to NATS, with the options under which a call is sent at most once."""

import asyncio
import logging
import re
import ssl
from collections.abc import Callable

from nats.aio.client import Client
from nats.errors import Error as NatsError

from mcpyard.services.settings import NatsSettings, SettingsError
from mcpyard.services.tasks import clock

log = logging.getLogger(__name__)

OLDEST_SERVER = (2, 10)  # before it, racing compare-and-set updates on a cluster have no single winner
FAILURES = (NatsError, TimeoutError, OSError)


class BusError(Exception):
    """NATS did not answer, or refused. A write may have happened all the same."""


class Connection:
    def __init__(self, settings: NatsSettings, role: str) -> None:
        self.client = Client()
        self.on_closed: Callable[[], object] = lambda: None
        self._settings = settings
        self._role = role
        self._opened = False
        self._last_error: Exception | None = None
        self._logged_at = -60.0

    @property
    def clustered(self) -> bool:
        return bool(self.client._server_info.get("cluster"))

    async def open(self, patience: float | None = None) -> None:
        """Connects, waiting for NATS for `patience` seconds or for ever."""
        try:
            async with asyncio.timeout(patience):
                await self._connect()
        except TimeoutError:
            cause = self._last_error or "no answer"
            raise SettingsError(f"NATS cannot be reached ({cause}). Check MCPYARD_NATS_URL.") from None
        except (NatsError, ValueError) as error:
            raise SettingsError(f"MCPYARD_NATS_URL cannot be used ({error}). Give nats://host:port.") from None
        self._opened = True
        self._check_server()

    async def close(self) -> None:
        self.on_closed = lambda: None
        if self._opened:
            try:
                await asyncio.wait_for(self.client.close(), 2)
            except FAILURES:
                log.warning("the connection to NATS did not close in time")

    async def _connect(self) -> None:
        await self.client.connect(
            list(self._settings.urls),
            name=f"mcpyard {self._role}",
            inbox_prefix=f"_INBOX.{self._role}",  # so that permissions can keep a user to its own replies
            user=self._settings.user,
            password=self._settings.password,
            tls=_tls(self._settings),
            pending_size=0,  # a buffer would send a request after its caller had given up
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.1,  # type: ignore[arg-type]
            connect_timeout=1,
            ping_interval=1,  # a frozen server keeps its connections open
            max_outstanding_pings=2,
            skip_subject_validation=True,  # no subject holds a user's text
            error_cb=self._on_error,
            closed_cb=self._on_closed,
        )

    def _check_server(self) -> None:
        info = self.client._server_info
        version = str(info.get("version"))
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_SERVER:
            raise SettingsError(f"The NATS server is version {version}, and mcpyard needs 2.10 or newer. Upgrade it.")
        if not info.get("jetstream"):
            raise SettingsError("The NATS server runs without JetStream. Start it with -js.")

    async def _on_error(self, error: Exception) -> None:
        if not self._opened and "authorization" in str(error).lower():
            raise SettingsError("NATS refused the credentials. Check MCPYARD_NATS_USER and MCPYARD_NATS_PASSWORD.")
        if not self._opened and isinstance(error, ssl.SSLCertVerificationError):
            raise SettingsError(
                f"The certificate of NATS is not trusted ({error.verify_message}). Check MCPYARD_NATS_CA."
            )
        self._last_error = error
        if clock() - self._logged_at > 5:
            self._logged_at = clock()
            log.info("trouble with NATS" if self._opened else "waiting for NATS", extra={"cause": repr(error)})

    async def _on_closed(self) -> None:
        self.on_closed()


def _tls(settings: NatsSettings) -> ssl.SSLContext | None:
    if settings.ca is None and settings.cert is None:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca)
        if settings.cert is not None:
            context.load_cert_chain(settings.cert, settings.key)
    except OSError as error:
        raise SettingsError(
            f"The TLS files cannot be loaded ({error}). Check MCPYARD_NATS_CA, _CERT and _KEY."
        ) from None
    return context
