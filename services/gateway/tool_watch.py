"""Notices when one caller's tools change, and does no work for commits that cannot have changed them."""

from mcpyard.projections import access
from mcpyard.projections.bundles import BundleView
from mcpyard.projections.state import State
from mcpyard.projections.verdicts import Denial
from mcpyard.services.bus.frames import Caller
from mcpyard.services.tasks import now


class ToolWatch:
    def __init__(self, state: State, caller: Caller) -> None:
        self._state = state
        self._caller = caller
        self._inputs = self._gather_inputs()
        self._fingerprint = self._take_fingerprint()

    def changed(self) -> bool:
        inputs, self._inputs = self._inputs, self._gather_inputs()
        if list(map(id, inputs)) == list(map(id, self._inputs)):
            return False
        fingerprint, self._fingerprint = self._fingerprint, self._take_fingerprint()
        return fingerprint != self._fingerprint

    def _gather_inputs(self) -> list[object]:
        state = self._state
        admitted = access.admit(state, self._caller.principal, self._caller.endpoint, now())
        if isinstance(admitted, Denial):
            return []
        grant, place = admitted
        if not isinstance(place, BundleView):
            return [grant, place]
        composites = [state.composites[name] for name in place.contents.composites]
        return [grant, place, *composites, *state.clients_of(place)]

    def _take_fingerprint(self) -> int:
        listing = access.listing(self._state, self._caller.principal, self._caller.endpoint, now())
        return hash(
            tuple((name, verdict.tool and verdict.tool.digest, verdict.sensitive) for name, verdict in listing.items())
        )
