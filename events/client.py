"""A client is a registered upstream server, with its accounts, their catalogues and the policy on its tools."""

from typing import Literal

from msgspec import field

from mcpyard.events.aggregate import Aggregate, Event, Value, event
from mcpyard.events.refusal import Code, Refusal

DEFAULT_ACCOUNT = "default"


class Definition(Value, frozen=True, kw_only=True):
    """How to reach an upstream. It is readable in the log for ever, so it holds no secret."""

    type: Literal["stdio", "http"]
    command: str | None = None
    args: tuple[str, ...] = ()
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    credential_env: str | None = None
    url: str | None = None
    credential_header: str | None = None
    protocol: Literal["auto", "legacy", "modern"] = "auto"
    timeout_seconds: float = 300
    idle_seconds: float = 900
    max_concurrency: int | None = None
    on_change: Literal["follow", "hold"] = "follow"


class Account(Value, frozen=True, kw_only=True):
    """An identity at the upstream. `credential` and the values of `env` and `headers` are sealed."""

    credential: str | None = None
    credential_file: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)

    def sealed(self) -> list[str]:
        return [*filter(None, [self.credential]), *self.env.values(), *self.headers.values()]


class Catalogue(Value, frozen=True, kw_only=True):
    """What an upstream offers one account, as the digests of stored documents."""

    about: str
    tools: tuple[str, ...]


class Client(Aggregate):
    KIND = "client"

    def clear(self) -> None:
        self.definition: Definition | None = None
        self.enabled = True
        self.accounts: dict[str, Account] = {}
        self.catalogues: dict[str, Catalogue] = {}
        self.disabled_tools: set[str] = set()
        self.sensitive_tools: set[str] = set()

    def register(self, definition: Definition) -> None:
        if self.definition is not None:
            fix = "Change it with sys_update_client, or choose another name."
            raise Refusal(Code.CONFLICT, f"The client {self.name!r} exists already. {fix}")
        self.record(ClientRegistered, definition=definition)

    def redefine(self, definition: Definition) -> None:
        if definition != self.definition:
            self.record(ClientRedefined, definition=definition)

    def set_enabled(self, enabled: bool) -> None:
        if enabled != self.enabled:
            self.record(ClientEnabledSet, enabled=enabled)

    def delete(self) -> None:
        self.record(ClientDeleted)

    def set_account(self, account: str, secrets: Account) -> None:
        if secrets != self.accounts.get(account):
            self.record(AccountSet, account=account, secrets=secrets)

    def delete_account(self, account: str) -> None:
        self.record(AccountDeleted, account=account)

    def record_catalogue(self, account: str, catalogue: Catalogue) -> None:
        if catalogue != self.catalogues.get(account):
            self.record(CatalogueRecorded, account=account, catalogue=catalogue)

    def set_tool_enabled(self, tool: str, enabled: bool) -> None:
        if enabled == (tool in self.disabled_tools):
            self.record(ToolEnabledSet, tool=tool, enabled=enabled)

    def set_tool_sensitive(self, tool: str, sensitive: bool) -> None:
        if sensitive != (tool in self.sensitive_tools):
            self.record(ToolSensitiveSet, tool=tool, sensitive=sensitive)

    def approve_tools(self, digests: frozenset[str]) -> None:
        if digests:
            self.record(ToolsApproved, digests=digests)


@event("client.registered")
class ClientRegistered(Event):
    definition: Definition

    def apply(self, client: Client) -> None:
        client.definition = self.definition


@event("client.redefined")
class ClientRedefined(Event):
    definition: Definition

    def apply(self, client: Client) -> None:
        client.definition = self.definition


@event("client.enabled_set")
class ClientEnabledSet(Event):
    enabled: bool

    def apply(self, client: Client) -> None:
        client.enabled = self.enabled


@event("client.deleted")
class ClientDeleted(Event):
    def apply(self, client: Client) -> None:
        client.clear()


@event("client.account_set")
class AccountSet(Event):
    account: str
    secrets: Account

    def apply(self, client: Client) -> None:
        client.accounts[self.account] = self.secrets
        if DEFAULT_ACCOUNT not in client.accounts:  # the first account ends the implicit one
            client.catalogues.pop(DEFAULT_ACCOUNT, None)


@event("client.account_deleted")
class AccountDeleted(Event):
    account: str

    def apply(self, client: Client) -> None:
        del client.accounts[self.account]
        client.catalogues.pop(self.account, None)


@event("client.catalogue_recorded")
class CatalogueRecorded(Event):
    account: str
    catalogue: Catalogue

    def apply(self, client: Client) -> None:
        client.catalogues[self.account] = self.catalogue


@event("client.tool_enabled_set")
class ToolEnabledSet(Event):
    tool: str
    enabled: bool

    def apply(self, client: Client) -> None:
        (client.disabled_tools.discard if self.enabled else client.disabled_tools.add)(self.tool)


@event("client.tool_sensitive_set")
class ToolSensitiveSet(Event):
    tool: str
    sensitive: bool

    def apply(self, client: Client) -> None:
        (client.sensitive_tools.add if self.sensitive else client.sensitive_tools.discard)(self.tool)


@event("client.tools_approved")
class ToolsApproved(Event):
    digests: frozenset[str]
