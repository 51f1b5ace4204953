"""The JSON Schema of a composite's input. A `$ref` is followed only within it: nothing is ever fetched."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mcpyard.services.control.command import invalid


def check(schema: dict[str, Any]) -> None:
    if schema.get("type") != "object":
        raise invalid('`input_schema` describes a tool\'s arguments, so it must have "type": "object".')
    try:
        Draft202012Validator.check_schema({"$schema": schema.get("$schema", "")})
        validator_for(schema, Draft202012Validator).check_schema(schema)
        root = Resource.from_contents(schema, DRAFT202012)
        _check_references(root, Registry().resolver_with_root(root))
        complaint(schema, {})
    except SchemaError as error:
        raise invalid(f"`input_schema` is not a JSON Schema: at {error.json_path}, {error.message[:300]}.") from None
    except Unresolvable as error:
        raise invalid(f"`input_schema` has a $ref to {error.ref[:200]!r}, outside itself. Put that in $defs.") from None
    except (RecursionError, ValueError, TypeError, AttributeError):
        raise invalid("`input_schema` is nested too deep, or has an $id or a $ref that leads nowhere.") from None


def complaint(schema: dict[str, Any], arguments: Any) -> str | None:
    """What is wrong with the arguments, if anything."""
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    error = best_match(validator.iter_errors(arguments))
    return None if error is None else f"at {error.json_path}, {error.message[:300]}"


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))
