"""How busy an invoker is, for its metrics."""

from mcpyard.services.bus.frames import Selection
from mcpyard.services.invoker.worker import Invoker


def workload(invoker: Invoker, max_sessions: int) -> dict[str, int]:
    seats = [seat.report("") for seat in invoker.seats.selected(Selection(""))]
    return {
        "in_flight": invoker.in_flight,
        "sessions": sum(seat.state == "running" for seat in seats),
        "max_sessions": max_sessions,
        "upstreams_down": sum(seat.state == "down" for seat in seats),
        "open_breakers": sum(seat.breaker == "open" for seat in seats),
    }
