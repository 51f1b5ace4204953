"""The control plane: one table of commands and queries, from which the tools, REST and the CLI are made."""
