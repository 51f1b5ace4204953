"""The `${...}` templates in a composite's steps.

Each holds a JMESPath over `input` and `steps.<id>`. A string that is one template keeps the value's type, `$${` is
a literal `${`, and what is put in is never expanded again.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.parser import ParsedResult
from msgspec import json

_OPENING = re.compile(r"\$?\$\{")
_BRACE_OR_QUOTED = re.compile(r"""[{}]|(['"`])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_LEFT_FIRST = ("subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe")


class BadTemplate(Exception):
    pass


def check(arguments: Any, earlier_steps: Collection[str]) -> None:
    for text in _strings(arguments):
        for part in _parts(text):
            if isinstance(part, ParsedResult):
                _check_functions(part.parsed, part.expression)
                for path in _paths(part.parsed):
                    _check_path(path, earlier_steps, part.expression)


def expand(arguments: Any, scope: dict[str, Any]) -> Any:
    if isinstance(arguments, dict):
        return {name: expand(value, scope) for name, value in arguments.items()}
    if isinstance(arguments, list):
        return [expand(value, scope) for value in arguments]
    if not isinstance(arguments, str):
        return arguments
    values = [part if isinstance(part, str) else _value(part, scope) for part in _parts(arguments)]
    if len(values) == 1:
        return values[0]
    return "".join(value if isinstance(value, str) else json.encode(value).decode() for value in values)


def _value(expression: ParsedResult, scope: dict[str, Any]) -> Any:
    try:
        return expression.search(scope)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise BadTemplate(f"${{{expression.expression}}} cannot be worked out: {str(error)[:300]}") from None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _parts(text: str) -> Iterator[str | ParsedResult]:
    at = 0
    while opening := _OPENING.search(text, at):
        if opening.start() > at:
            yield text[at : opening.start()]
        if opening[0] == "$${":
            at = opening.end()
            yield "${"
        else:
            at = _closing(text, opening.end()) + 1
            yield _compiled(text[opening.end() : at - 1])
    if at < len(text):
        yield text[at:]


def _closing(text: str, start: int) -> int:
    depth = 1
    for token in _BRACE_OR_QUOTED.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise BadTemplate(f"{text[start - 2 : start + 60]!r} has no closing brace. For a literal ${{, write $${{")


def _compiled(expression: str) -> ParsedResult:
    try:
        return jmespath.compile(expression)
    except (JMESPathError, RecursionError) as error:
        raise BadTemplate(f"${{{expression[:200]}}} is not JMESPath: {str(error).splitlines()[0][:200]}") from None


def _check_functions(node: Any, expression: str) -> None:
    if not isinstance(node, dict):
        return
    if node["type"] == "function_expression" and node["value"] not in Functions.FUNCTION_TABLE:
        raise BadTemplate(f"${{{expression}}} calls {node['value']}(), which JMESPath does not have")
    for child in node["children"]:
        _check_functions(child, expression)


def _paths(node: Any) -> Iterator[list[str]]:
    """The runs of plain names that start at the root of the scope."""
    kind, children = node["type"], node["children"]
    if kind == "field":
        yield [node["value"]]
    elif kind == "subexpression" and children[0]["type"] == "field":
        yield [child["value"] for child in itertools.takewhile(lambda child: child["type"] == "field", children)]
    elif kind != "expref":
        for child in children[:1] if kind in _LEFT_FIRST else children:
            yield from _paths(child)


def _check_path(path: list[str], earlier_steps: Collection[str], expression: str) -> None:
    if path[0] not in ("input", "steps"):
        raise BadTemplate(f"${{{expression}}} must start at `input` or `steps`")
    if path[0] == "steps" and len(path) > 1 and path[1] not in earlier_steps:
        raise BadTemplate(f"${{{expression}}} names {path[1]!r}, which is not an earlier step")
    if path[0] == "steps" and len(path) > 2 and path[2] not in ("text", "data"):
        raise BadTemplate(f"${{{expression}}} names {path[2]!r}, but a step has only `text` and `data`")
