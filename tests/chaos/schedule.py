"""Which fault comes when. The same seed gives the same schedule, and every fifteen faults have one of each sort."""

import itertools
import random
from typing import NamedTuple

BRIEF = (0.5, 4)  # seconds; on either side of the proof that a worker is current
LONG = (12, 14)  # past a lease
ELECTION = (1, 12)

DECK = [
    *itertools.product(["gateway", "invoker"], ["kill", "restart", "freeze", "cut"], [BRIEF]),
    *itertools.product(["gateway", "invoker"], ["freeze", "cut"], [LONG]),
    *itertools.product(["nats"], ["kill", "restart", "freeze"], [ELECTION]),
]
AT_ONCE = {"gateway": 1, "invoker": 2, "nats": 1}  # of two, three and three, so that service stays possible
RECOVERY = {"gateway": 1.5, "invoker": 2, "nats": 6}  # seconds before the next fault may take its place


class Fault(NamedTuple):
    at: float  # seconds from the start
    kind: str
    action: str
    seconds: float
    lot: int  # chooses the victim

    def __str__(self):
        return f"{self.at:6.1f} s  {self.action} {self.kind} for {self.seconds:.1f} s"


def schedule(seed, count):
    """Faults on different kinds of process overlap."""
    chance, faults = random.Random(seed), []
    free_at = {kind: [1.0] * places for kind, places in AT_ONCE.items()}
    while len(faults) < count:
        for kind, action, span in chance.sample(DECK, min(len(DECK), count - len(faults))):
            places = free_at[kind]
            at, seconds = places.pop(places.index(min(places))) + chance.uniform(0, 1), chance.uniform(*span)
            places.append(at + seconds + RECOVERY[kind])
            faults.append(Fault(at, kind, action, seconds, chance.randrange(1 << 16)))
        start = max(max(places) for places in free_at.values()) - 5  # no kind runs far ahead of the others
        free_at = {kind: [max(start, at) for at in places] for kind, places in free_at.items()}
    return sorted(faults)
