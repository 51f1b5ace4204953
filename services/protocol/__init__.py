"""MCP on the wire, in both eras, and the translation between them. No I/O."""
