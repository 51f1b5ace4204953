"""Text to data. The content says whether it is JSON (with comments), TOML or YAML; a file's name does not.

The parsers' own messages show the line that they stopped at, which may hold a secret, so only their causes are kept.
"""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, Self

import yaml

from mcpyard.services.config.problems import Where

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/|^[ \t]*#[^\n]*|[\xa0\u200b\ufeff]", re.DOTALL | re.MULTILINE)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*(?:[}}\]]|\Z))")
_JSON = re.compile(rf"\s*(\{{|\[\s*[\[{{\]]|{_STRING}\s*:\s*\{{)")
_TOML = re.compile(r"""(\s*#.*\n)*\s*(\[.+\]\s*(#.*)?$|[\w."'-]+\s*=)""", re.MULTILINE)
_TOML_TOKEN = re.compile(rf"""(?s:"{{3}}(?:\\.|[^\\])*?"{{3,5}}|'{{3}}.*?'{{3,5}})|{_STRING}|'.*?'|#.*|[][{{}}\n]""")
_FENCED = re.compile(r"(\s*)```\w*(.*)```\s*", re.DOTALL)
_BEFORE_A_VALUE = re.compile(r"^[ \xa0-]*([\w.-]+[ \xa0]*[:=][ \xa0]*)?", re.MULTILINE)
_JSON_FIXES = (
    ("[“”‘’]", 'Use straight quotes (") for the curly ones.'),  # noqa: RUF001
    (r'\\[^"\\/bfnrt]', "Write each backslash twice."),
    (r"^\s*'|:\s*'", "JSON needs double quotes."),
)
_YAML_FIXES = (
    (r"^\s*\t", "Indent with spaces, not tabs."),
    ("\xa0", "Replace its no-break spaces with plain ones."),
    (r"[\[{].*\$\{", 'Inside [...] or {...}, put quotes around a reference: "${NAME}".'),
    (r"(^|[\s\[,])[@*%`]", "Put quotes around a value that begins with @, *, % or `."),
)


class Malformed(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Number(float):
    """Keeps its spelling, since 3.10 in a list of arguments is not 3.1."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def decode(content: bytes) -> str:
    """Takes UTF-8, -16 and -32, with or without a byte-order mark, and any line ends."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Malformed("This is not UTF-8 text. Save it as UTF-8.", content.count(b"\n", 0, error.start) + 1) from None
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a\0")


def unpasted(text: str) -> str:
    """Without what comes along from a web page: a Markdown fence, and no-break spaces before a value."""
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[2]
    return _BEFORE_A_VALUE.sub(lambda found: found[0].replace("\xa0", " "), text)


def parse(text: str) -> Any:
    try:
        if _JSON.match(bare := _plain_json(text)):
            return _json(bare)
        return _toml(text) if _TOML.match(text) else _yaml(text)
    except RecursionError:
        raise Malformed("It is nested too deeply, or holds itself. Flatten it.") from None


def as_yaml(data: Any) -> bytes:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120).encode()


def lines_in(text: str) -> Callable[[Where], int | None]:
    """Gives the line of a value, or of the nearest that holds it. YAML's parser finds them in JSON too."""
    if _JSON.match(bare := _plain_json(text)):
        text = _braced(bare).replace("\t", " ")
    elif _TOML.match(text):
        return partial(_nearest, _toml_lines(text))
    try:
        return partial(_line_of, yaml.compose(text, yaml.SafeLoader))
    except yaml.YAMLError:
        return lambda where: None


def _line_of(node: yaml.Node | None, where: Where) -> int | None:
    line = None
    for step in where:
        if isinstance(node, yaml.MappingNode):
            found = [(key, value) for key, value in node.value if key.value == step]
        elif isinstance(node, yaml.SequenceNode):
            found = [(item, item) for index, item in enumerate(node.value) if index == step]
        else:
            found = []
        if not found:
            break
        line, node = found[0][0].start_mark.line + 1, found[0][1]
    return line


def _toml_lines(text: str) -> dict[Where, int]:
    """The first line of each table and key. `tomllib` keeps no places, so it is given one statement at a time."""
    lines: dict[Where, int] = {}
    arrays: Counter[Where] = Counter()
    table: Where = ()
    for found, line in _toml_statements(text):
        is_table = found.lstrip().startswith("[")
        where, value = () if is_table else table, tomllib.loads(found)
        while isinstance(value, dict) and len(value) == 1:
            [(key, value)] = value.items()
            where = (*where, key)
            lines.setdefault(where, line)
            arrays[where] += is_table and isinstance(value, list)
            if arrays[where]:  # `[[name]]` begins the next table of an array, and what follows is of that one
                where = (*where, arrays[where] - 1)
                lines.setdefault(where, line)
        table = where if is_table else table
    return lines


def _toml_statements(text: str) -> Iterator[tuple[str, int]]:
    """A statement ends with the first line end that is in no string and no brackets."""
    start, line, depth = 0, 1, 0
    for token in _TOML_TOKEN.finditer(f"{text}\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0] == "\n" and not depth:
            yield (statement := text[start : token.end()]), line
            start, line = token.end(), line + statement.count("\n")


def _nearest(lines: dict[Where, int], where: Where) -> int | None:
    return next((lines[where[:end]] for end in range(len(where), 0, -1) if where[:end] in lines), None)


def _plain_json(text: str) -> str:
    """With spaces for comments and last commas, so that all else stays on its line."""

    def blank(found: re.Match[str]) -> str:
        return found[1] or re.sub(".", " ", found[0])

    return _LAST_COMMA.sub(blank, _COMMENT.sub(blank, text))


def _braced(text: str) -> str:
    """READMEs often show `"mcpServers": {...}` with nothing around it."""
    return f"{{{text}}}" if text.lstrip().startswith('"') else text


def _json(text: str) -> Any:
    try:
        return json.loads(_braced(text), parse_float=Number, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if "property name" in error.msg and re.match(r"[\w']", error.doc[error.pos :]):
            return _yaml(error.doc.replace("\t", " "))  # which takes {name: 'value'}
        fix = _fix(text, error.lineno, _JSON_FIXES) or "Look for a missing comma, quote or bracket here or just above."
        raise Malformed(f"This is not valid JSON: {error.msg.removesuffix(' at')}. {fix}", error.lineno) from None
    except ValueError:
        raise Malformed("A number has too many digits. Put quotes around it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value and not key.startswith(("//", "_", "#")):  # those stand for comments
            raise Malformed(f"{key!r} is given twice in one object. Remove or rename one.")
    return found


def _toml(text: str) -> Any:
    try:
        return tomllib.loads(text, parse_float=Number)
    except tomllib.TOMLDecodeError as error:
        fix = "Text needs straight quotes around it, and a backslash needs single ones."
        cause, *place = re.split(r" \(at line (\d+), .*", str(error))
        raise Malformed(f"This is not valid TOML: {cause}. {fix}", int(place[0]) if place else None) from None


def _yaml(text: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = re.sub(r""" (['"])(?!<)[^'"]{4,}.*""", "", error.problem or "it cannot be read")
        fix = _fix(text, line, _YAML_FIXES) or "Check the indentation and the quotes here and just above."
        raise Malformed(f"This is not valid YAML: {cause}. {fix}", line) from None
    except yaml.YAMLError:
        raise Malformed("It holds control characters, so it is not a text file. Save it as UTF-8 text.") from None
    if len(documents) > 1:
        raise Malformed("It holds several YAML documents. Remove the `---` between them.")
    return documents[0] if documents else None


def _fix(text: str, line: int, fixes: tuple[tuple[str, str], ...]) -> str | None:
    culprit = "".join(text.split("\n")[line - 1 : line])
    return next((fix for pattern, fix in fixes if re.search(pattern, culprit)), None)


class _Dumper(yaml.SafeDumper):
    """Indents lists as people do, and escapes the line breaks of Unicode, which would not read back."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


class _Loader(yaml.SafeLoader):
    """Without YAML 1.1's surprises: `no`, `0755`, `12:30` and dates stay as typed, and a key may not come twice."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith("tag:yaml.org,2002:"):
            return super().construct_object(node, deep=True)
        kind, text = node.tag.rpartition(":")[2], node.value
        if kind == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if kind == "int" and re.fullmatch(r"0|-?[1-9]\d{0,999}", text):
            return int(text)
        if kind == "float" and re.fullmatch(r"[-+]?\d*\.\d*([eE][-+]\d+)?", text):
            return Number(text)
        return None if kind == "null" else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Malformed("A key must be text. Put quotes around {...} or [...].", key.start_mark.line + 1)
            if key.value in seen:
                raise Malformed(f"{key.value!r} is given twice. Remove or rename one.", key.start_mark.line + 1)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value) for key, value in node.value}
