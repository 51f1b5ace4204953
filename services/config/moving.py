"""Moves the secrets in a server's arguments and URL to its account, and leaves `${NAME}` for the invoker to fill."""

import base64
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import unquote

from mcpyard.services.config import spotting
from mcpyard.services.config.spotting import Span

_LOGIN = re.compile(r"(?<=://)([^/?#]*)@")
_SHORTEST_KNOWN = 6  # a shorter value of a variable turns up in an argument by chance


class Mover:
    """`env` and `headers` are the account's. `taken` has the values that references gave, each with a name."""

    def __init__(self, env: dict[str, str], headers: dict[str, str]) -> None:
        self.moved: list[str] = []
        self._env, self._headers = env, headers
        self._known = {
            value: name
            for name, value in env.items()
            if spotting.is_secret(value, name) and len(value) >= _SHORTEST_KNOWN
        }

    def argument(self, text: str, earlier: Sequence[str], taken: Mapping[str, str]) -> str:
        known = {**self._known, **taken}
        spans = [found.span() for value in known for found in re.finditer(re.escape(value), text)]
        pieces = _cut(text, [*spans, *spotting.in_argument(text, earlier, likely=True)])
        return "".join(self._reference(piece, known) if secret else _literal(piece) for piece, secret in pieces)

    def url(self, url: str, taken: Mapping[str, str]) -> str:
        url, known = self._without_login(url), {**self._known, **taken}

        def is_secret(piece: str, name: str) -> bool:
            referred = any(value in piece or (piece in value and len(piece) > 4) for value in known)
            return referred or spotting.is_secret(piece, name, likely=True)

        spans = [(start, end) for (start, end), name in spotting.url_pieces(url) if is_secret(url[start:end], name)]
        pieces = _cut(url, spans)  # the invoker quotes what it fills in
        return "".join(
            self._reference(unquote(piece), known) if secret else _literal(piece) for piece, secret in pieces
        )

    def _without_login(self, url: str) -> str:
        if not (login := _LOGIN.search(url)):
            return url
        user, _, password = login[1].partition(":")
        basic = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
        if "authorization" not in map(str.lower, self._headers):
            self._headers["Authorization"] = f"Basic {basic}"
        self.moved.append("the header Authorization")
        return url.replace(login[0], "", 1)

    def _reference(self, secret: str, known: Mapping[str, str]) -> str:
        preferred = [known[secret]] if secret in known and known[secret].isidentifier() else []
        names = itertools.chain(preferred, (f"SECRET_{number}" for number in itertools.count(1)))
        name = next(name for name in names if self._env.setdefault(name, secret) == secret)
        self.moved.append(name)
        return f"${{{name}}}"


def _cut(text: str, spans: Iterable[Span]) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it is secret. Spans may overlap."""
    secret: set[int] = set()
    for start, end in spans:
        secret.update(range(len(text[:start].rstrip("$")), end))  # a dollar before `${` would escape it
    runs = itertools.groupby(range(len(text)), secret.__contains__)
    return [("".join(text[index] for index in run), inside) for inside, run in runs]


def _literal(text: str) -> str:
    return text.replace("${", "$${")
