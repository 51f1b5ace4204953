"""The bundle read model."""

from collections.abc import Mapping

from msgspec import Struct

from mcpyard.events.bundle import EVERY_TOOL, Contents, Member
from mcpyard.projections.names import bundled_name, safe_name


class BundleView(Struct, frozen=True):
    name: str
    contents: Contents
    members: Mapping[str, Member]  # those listed one by one, under the names that callers see
    whole_clients: Mapping[str, None]  # those listed with "*": a set that keeps its order
    composites: frozenset[str]

    @classmethod
    def of(cls, name: str, contents: Contents) -> "BundleView":
        members = {name_of(member): member for member in contents.tools if member.tool != EVERY_TOOL}
        whole = dict.fromkeys(member.client for member in contents.tools if member.tool == EVERY_TOOL)
        return cls(name, contents, members, whole, frozenset(contents.composites))


def name_of(member: Member) -> str:
    return bundled_name(member.client, member.tool) if member.alias is None else safe_name(member.alias)
