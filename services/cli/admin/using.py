"""`mcpyard status`, `call` and `connect`."""

from typing import Annotated

import typer

from mcpyard.services.cli import options
from mcpyard.services.cli.admin import completion
from mcpyard.services.cli.admin.snippets import Host
from mcpyard.services.cli.admin.terminal import AsJson
from mcpyard.services.cli.errors import FAILED

commands = typer.Typer()

Name = Annotated[
    str,
    typer.Argument(
        metavar="NAME",
        help="A client or a bundle; or a path, as in /mcp-custom/NAME.",
        autocompletion=completion.of("client"),
    ),
]
Accounts = Annotated[
    list[str] | None,
    typer.Option("--account", metavar="[CLIENT=]ACCOUNT", help="The account that the new key runs as."),
]


@commands.command()
def status(as_json: AsJson = False, data: options.Data = None) -> None:
    """Show how the gateway and each client are.

    Exits 1 if the gateway cannot serve calls.
    """
    from mcpyard.services.cli.admin import overview
    from mcpyard.services.cli.remote import Remote

    if not overview.show(Remote.find(data), as_json=as_json):
        raise typer.Exit(FAILED)


@commands.command()
def call(
    name: Name,
    tool: Annotated[str | None, typer.Argument(metavar="TOOL", help="Without it, the tools are listed.")] = None,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Or one JSON object, or @FILE.")
    ] = None,
    accounts: Accounts = None,
    confirm: Annotated[bool, typer.Option("--confirm", help="Confirm a sensitive tool.")] = False,
    as_json: AsJson = False,
    data: options.Data = None,
) -> None:
    """Call a tool, as a caller would.

    Uses the key in MCPYARD_KEY; without one, mints a key for this call and revokes it afterwards. Exits 1 if the
    result is an error. For example: mcpyard call time get_current_time timezone=Europe/Oslo
    """
    from mcpyard.services.cli.admin.calling import Trial
    from mcpyard.services.cli.remote import Remote

    if not Trial(tool, arguments or [], confirm, as_json).run(Remote.find(data), name, accounts or []):
        raise typer.Exit(FAILED)


@commands.command()
def connect(
    name: Name,
    host: Annotated[Host, typer.Option("--for", help="The MCP host to write it for.")] = Host.CLAUDE_CODE,
    mint: Annotated[str | None, typer.Option(metavar="LABEL", help="Mint a key for it, and put that in.")] = None,
    accounts: Accounts = None,
    data: options.Data = None,
) -> None:
    """Print an MCP host's configuration for an endpoint.

    Without --mint, it takes the key from the host's variable MCPYARD_KEY.
    """
    from mcpyard.services.cli.admin import endpoints, snippets, terminal
    from mcpyard.services.cli.remote import Remote

    if accounts and mint is None:
        raise typer.BadParameter("An account is chosen by the key, so it needs --mint LABEL.", param_hint="--account")
    remote = Remote.find(data)
    endpoint = endpoints.find(remote, name)
    key = None if mint is None else endpoint.mint(remote, accounts or [], label=mint)["key"]
    terminal.say(snippets.advice(host, key), err=True)
    print(snippets.written(host, endpoint.name, remote.url + endpoint.path, key))
