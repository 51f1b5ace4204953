"""`mcpyard audit` and `mcpyard restore`."""
