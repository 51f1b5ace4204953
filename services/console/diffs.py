"""JSON as people read it, and the lines in which two such texts differ."""

import difflib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import json

LONGEST_COMPARED = 400  # lines; the search for a short diff is quadratic


class Line(NamedTuple):
    kind: Literal["same", "removed", "added"]
    text: str


def pretty(value: object) -> str:
    """Takes JSON, or what can be made JSON. Characters that would not show are spelled out: they can hide orders."""
    encoded = value if isinstance(value, bytes) else json.encode(value, order="deterministic")
    text = json.format(encoded, indent=2).decode(errors="replace")
    return "\n".join(line if line.isprintable() else "".join(map(_visible, line)) for line in text.split("\n"))


def _visible(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def between(before: object | None, after: object | None) -> list[Line]:
    """Every line of both. None stands for what does not exist."""
    old, new = ([] if value is None else pretty(value).split("\n") for value in (before, after))
    return list(_lines(old, new))


def _lines(old: list[str], new: list[str]) -> Iterator[Line]:
    short = max(len(old), len(new)) <= LONGEST_COMPARED
    steps = difflib.SequenceMatcher(None, old, new).get_opcodes() if short else [("replace", 0, len(old), 0, len(new))]
    for step, old_start, old_end, new_start, new_end in steps:
        yield from (Line("same" if step == "equal" else "removed", text) for text in old[old_start:old_end])
        if step != "equal":
            yield from (Line("added", text) for text in new[new_start:new_end])
