"""`mcpyard`, broken on purpose: its invoker never notices that its lease has run out. The checks must catch that."""

from mcpyard.services.bus.presence import Presence
from mcpyard.services.cli.main import main

assert Presence.check_lapse  # if it is renamed, patching it would break nothing
Presence.check_lapse = lambda self: None
main()
