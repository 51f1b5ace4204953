"""The JSON Schema of a composite's input. A `$ref` is followed only within it: nothing is ever fetched."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mcpyard.services.control.command import invalid

_UNUSABLE = (RecursionError, ValueError, TypeError, AttributeError, LookupError, ArithmeticError, re.error)
_OF_THE_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


def check(schema: dict[str, Any]) -> None:
    if schema.get("type") != "object":
        raise invalid('`input_schema` describes a tool\'s arguments, so it must have "type": "object".')
    try:
        Draft202012Validator.check_schema({"$schema": schema.get("$schema", "")})
        validator_for(schema, Draft202012Validator).check_schema(schema)
        root = Resource.from_contents(schema, DRAFT202012)
        parts = _parts(root, Registry().resolver_with_root(root))
        _check_references({id(part): (part, targets) for part, targets in parts})
    except SchemaError as error:
        raise invalid(f"`input_schema` is not a JSON Schema: at {error.json_path}, {error.message[:300]}.") from None
    except Unresolvable as error:
        raise invalid(f"`input_schema` has a $ref to {error.ref[:200]!r}, outside itself. Put that in $defs.") from None
    except _UNUSABLE:
        raise invalid("`input_schema` is nested too deep, or has an $id or a $ref that leads nowhere.") from None


def complaint(schema: dict[str, Any], arguments: Any) -> str | None:
    """What is wrong with the arguments, if anything."""
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(arguments))
    except (Unresolvable, *_UNUSABLE) as failure:
        return f"the schema cannot be applied to them ({type(failure).__name__})"
    return None if error is None else f"at {error.json_path[:300]}, {error.message[:300]}"


def _parts(resource: Resource[Any], resolver: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each schema within the schema, with those that it refers to."""
    part = resource.contents
    references = [part[name] for name in ("$ref", "$dynamicRef") if isinstance(part, dict) and name in part]
    yield part, [resolver.lookup(reference).contents for reference in references]
    for inner in resource.subresources():
        yield from _parts(inner, resolver.in_subresource(inner))


def _check_references(parts: dict[int, tuple[Any, list[Any]]]) -> None:
    """A $ref must lead to a part that was checked, and not back to itself without going into the value."""
    leads_to: dict[int, list[int]] = {}
    for key, (part, targets) in parts.items():
        if any(id(target) not in parts and not isinstance(target, bool) for target in targets):
            raise invalid("`input_schema` has a $ref to something that is not one of its schemas. Put that in $defs.")
        leads_to[key] = [id(inner) for inner in [*targets, *_of_the_same_value(part)]]
    try:
        TopologicalSorter(leads_to).prepare()
    except CycleError:
        raise invalid("`input_schema` has a $ref that leads back to itself and so never ends. Take it out.") from None


def _of_the_same_value(part: Any) -> Iterator[Any]:
    if isinstance(part, dict):
        for inner in (part[name] for name in _OF_THE_SAME_VALUE if name in part):
            yield from inner if isinstance(inner, list) else [inner]
        yield from part.get("dependentSchemas", {}).values()
