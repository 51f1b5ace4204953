"""The parts of mcpyard that touch the world."""
