"""`mcpyard client ...` and the other nouns. Their verbs are made from the table, once a noun is asked for."""

from typing import Any

import typer
from typer.core import TyperGroup

from mcpyard.services.cli.admin.wording import NOUNS


class _Noun(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        self._load()
        return super().list_commands(ctx)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        self._load()
        return super().get_command(ctx, cmd_name)

    def _load(self) -> None:
        from mcpyard.services.cli.admin import verbs

        if not self.commands:
            self.commands.update(verbs.of(str(self.name)).commands)


def add_to(app: typer.Typer) -> None:
    for noun, summary in NOUNS.items():
        app.add_typer(typer.Typer(cls=_Noun, no_args_is_help=True), name=noun, help=summary)
