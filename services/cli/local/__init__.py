"""All that `mcpyard up` needs to run a whole deployment on one machine."""
