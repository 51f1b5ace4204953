"""Who gives a command, and what that allows."""

from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from mcpyard.events.key import Role
from mcpyard.events.refusal import Code, Refusal
from mcpyard.projections.state import State

ADMIN = "admin"  # the principal of the admin token
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Actor:
    principal: str
    role: Role
    elevated: bool
    exec: bool

    @classmethod
    def of(cls, principal: str, state: State, at: datetime) -> "Actor":
        if principal == ADMIN:
            return cls(ADMIN, "admin", elevated=True, exec=True)
        key = state.keys.of_principal(principal)
        if key is None or not key.live(at) or key.grant.role is None:
            raise Refusal(Code.FORBIDDEN, "The control plane needs the admin token, or a live key that has a role.")
        return cls(principal, key.grant.role, key.grant.elevated, key.grant.exec)

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def require_exec(self, fields: list[str]) -> None:
        if fields and not self.exec:
            cause = f"Setting `{fields[0]}` amounts to a shell on the invokers."
            raise Refusal(Code.FORBIDDEN, f"{cause} It needs the admin token, or an admin key with `exec`.")
