"""Lists come in pages. A cursor is the sort key of a page's last item, so it holds while the list changes."""

import heapq
from collections.abc import Callable, Iterable
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from mcpyard.services.control.command import Arguments

S = TypeVar("S")
T = TypeVar("T")


class Page(Struct, Generic[T], omit_defaults=True):
    items: list[T]
    next_cursor: str | None = None


class Listing(Arguments, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000, description="The most items to return.")] = 100
    cursor: Annotated[str, Meta(max_length=2000, description="The `next_cursor` of the page before.")] | None = None

    def page(self, sources: Iterable[S], key: Callable[[S], str], item: Callable[[S], T]) -> Page[T]:
        later = (source for source in sources if self.cursor is None or key(source) > self.cursor)
        chosen = heapq.nsmallest(self.limit + 1, later, key=key)
        cursor = key(chosen[self.limit - 1]) if len(chosen) > self.limit else None
        return Page([item(source) for source in chosen[: self.limit]], cursor)
