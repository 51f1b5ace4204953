"""How a command fails: one message on stderr, and a status that tells a refusal from wrong settings."""

PREFIX = "mcpyard: "

FAILED = 1
BAD_SETTINGS = 2


class CommandError(Exception):
    """A check failed or a command was refused. The message names the cause and the fix."""
