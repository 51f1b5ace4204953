"""A plan, and what came of it, as people read them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mcpyard.services.cli.admin.results import Item, indented
from mcpyard.services.cli.admin.terminal import say
from mcpyard.services.cli.admin.wording import translated

_MARKS = {"add": ("+", "green"), "change": ("~", "yellow"), "remove": ("-", "red")}
_NAMES_SHOWN = 12


def show_plan(plan: Item) -> None:
    for change in plan["changes"]:
        mark, colour = _MARKS[change["action"]]
        ending = " (revoked for good)" if (change["action"], change["kind"]) == ("remove", "key") else ""
        say(f"{mark} {change['kind']} {change['name']}{ending}", colour)
        for detail in change["details"]:
            say(f"    {detail}")
    _section("Access", [line for change in plan["access"] for line in _access(change)], first=not plan["changes"])
    unlisted = [f"Not in the file, and kept without --prune: {_some(plan['unlisted'])}."] if plan["unlisted"] else []
    notes = [*map(translated, plan["notes"]), *unlisted]
    _section("Notes", notes, first=not plan["changes"])
    counts = Counter(change["action"] for change in plan["changes"])
    summary = ", ".join(f"{counts[action]} to {action}" for action in _MARKS if counts[action])
    gap = "\n" if counts or notes else ""
    say(f"{gap}Plan at position {plan['position']}: {summary or 'no changes'}.")


def show_outcome(applied: Item) -> None:
    say(f"Applied, at position {applied['position']}.", "green")
    width = max((len(key["label"]) for key in applied["keys"]), default=0)
    _section("New keys, shown this once", [f"{key['label']:<{width}}  {key['key']}" for key in applied["keys"]])
    for problem in applied["problems"]:
        heading = f" is not ready as {problem['account']}" if problem["account"] else ""
        say(f"\nThe client {problem['client']}{heading}:\n{indented(problem['problem'])}", "yellow", err=True)


def _section(title: str, lines: Sequence[str], *, first: bool = False) -> None:
    if lines:
        say("\n".join([f"{title}:" if first else f"\n{title}:", *(f"  {line}" for line in lines)]))


def _access(change: Item) -> Iterator[str]:
    for field, mark, verb in (("gained", "+", "gains"), ("lost", "-", "loses")):
        for account in dict.fromkeys(way["account"] for way in change[field]):
            names = dict.fromkeys(_name(way) for way in change[field] if way["account"] == account)
            running = f" as {account}" if account else ""
            yield f"{mark} {change['label']} at {change['endpoint']}{running} {verb} {_some([*names])}"


def _name(way: Item) -> str:
    if way["client"] is None:
        return f"the role {way['name']}"
    if way["name"] is None:
        return "access"
    return f"every tool of {way['client']}" if way["name"] == "*" else str(way["name"])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
