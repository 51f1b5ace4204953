"""`python -m` runs the command line, which is how `up` starts its workers under its own interpreter."""

from mcpyard.services.cli.main import main

main()
