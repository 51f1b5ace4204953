"""A visitor of the console with no browser: one cookie jar, and forms posted as they are given."""

import html
import itertools
import re
from http.cookies import SimpleCookie
from urllib.parse import urlencode

from tests.support.deployment import ADMIN_TOKEN
from tests.support.web import fetch


class Visitor:
    """Takes turns with the gateways at `urls`. Each reply also has its `html`, and its `text` without the tags."""

    def __init__(self, urls, secret=ADMIN_TOKEN):
        self.cookies, self._urls = {}, itertools.cycle(urls)
        if secret is not None:
            assert self.post("/sign-in", {"secret": secret}).status == 303
            self.token = field_of(self.get("/composites"), "form_token")

    @property
    def signed_in(self):
        return self.get("/composites").status == 200

    def get(self, path, /, **query):
        return self.request("GET", f"{path}?{urlencode(query)}" if query else path)

    def read(self, path, /, **query):
        """The text of a page that must be there."""
        reply = self.get(path, **query)
        assert reply.status == 200, reply.text
        return reply.text

    def do(self, command, /, **fields):
        return self.post(f"/do/{command}", {"form_token": self.token} | fields)

    def confirm(self, command, question):
        return self.do(command, confirmed=field_of(question, "confirmed"))

    def post(self, path, fields, headers=None):
        return self.request("POST", path, urlencode(fields, doseq=True).encode(), headers)

    def request(self, method, path, body=None, headers=None):
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        reply = fetch(f"{next(self._urls)}/console{path}", method, body, {"Cookie": cookie} | (headers or {}))
        for line in reply.headers.get_all("Set-Cookie", []):
            self.cookies |= {name: morsel.value for name, morsel in SimpleCookie(line).items()}
        reply.html = reply.body.decode()
        reply.text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.html)).split())
        return reply


def field_of(reply, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', reply.html)[1])
