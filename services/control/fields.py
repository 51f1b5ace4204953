"""The kinds of argument that several commands share."""

from typing import Annotated

from msgspec import Meta

NAME_RULE = "1 to 40 of a-z 0-9 _ -, beginning and ending with a letter or digit, with no __."
NAME_PATTERN = r"^(?!.*__)[a-z0-9](?:[a-z0-9_-]{0,38}[a-z0-9])?$(?!\n)"


def about(description: str) -> Meta:
    return Meta(description=description)


Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
ClientName = Annotated[Name, about(f"The client's name: {NAME_RULE}")]
AccountName = Annotated[Name, about(f"The account's name: {NAME_RULE}")]
ToolName = Annotated[
    str, Meta(min_length=1, max_length=512, description="The tool's name, as sys_list_tools gives it.")
]
KeyId = Annotated[str, Meta(max_length=100, description="The key's id, as sys_list_keys gives it; not its secret.")]

Text = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=65_536)]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$(?!\n)", max_length=200)]
HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$(?!\n)", max_length=200)]
