"""Reads a command's arguments, and says what is wrong with them in words that name the fix."""

import re
from typing import Any

from msgspec import ValidationError, json

from mcpyard.events.refusal import suggestion
from mcpyard.services.control.command import Arguments, Command, invalid

_UNKNOWN = re.compile(r"unknown field `(.*?)`", re.DOTALL)
_MISSING = re.compile(r"missing required field `(\w+)`")
_PLACE = re.compile(r" - at (?:`key` in )?`\$(.*)`$")


def parse(command: Command, arguments: bytes) -> Arguments:
    try:
        return json.decode(arguments, type=command.arguments)
    except ValidationError as error:
        raise invalid(_explained(str(error), command)) from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"The arguments are not a JSON object in UTF-8: {error}.") from None


def _explained(error: str, command: Command) -> str:
    place = _PLACE.search(error)
    path = place[1].lstrip(".") if place else ""
    schema, where = _schema_at(command.schema(), path), f" in `{path}`" if path else ""
    fields = schema.get("properties", {})
    if unknown := _UNKNOWN.search(error):
        known = f"The fields are: {', '.join(fields)}." if fields else "It takes none."
        return f"sys_{command.name} has no field {unknown[1][:100]!r}{where}.{suggestion(unknown[1], fields)} {known}"
    if missing := _MISSING.search(error):
        meaning = _schema_at(schema, missing[1]).get("description", "") if missing[1] in fields else ""
        return f"sys_{command.name} needs `{missing[1]}`{where}. {meaning}".strip()
    cause = "this is not an allowed form" if "matching regex" in error else _PLACE.sub("", error)[:300]
    choices = f" One of: {', '.join(map(str, schema['enum']))}." if "enum" in schema else ""
    return f"`{path or 'arguments'}` is invalid: {cause}.{choices} {schema.get('description', '')}".strip()


def _schema_at(schema: dict[str, Any], path: str) -> dict[str, Any]:
    """The schema at a path such as `tools[0].client`, with the nearest description on the way there."""
    for step in re.findall(r"\w+|\[.*?\]", path):
        inner = schema.get("items", {}) if step.startswith("[") else schema.get("properties", {}).get(step, {})
        nullable: dict[str, Any] = next(
            (choice for choice in inner.get("anyOf", []) if choice.get("type") != "null"), {}
        )
        schema = {"description": schema.get("description", "")} | inner | nullable
    return schema
