"""What a worker tells of itself when it is measured. Counts run from the worker's start."""

from collections.abc import Iterable

from msgspec import Struct, field

BOUNDS_MS = (0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)


class Usage(Struct):
    """The calls of one client or key. `buckets` has a count for each bound, and a last one for all that is slower."""

    calls: dict[tuple[str, str], int] = field(default_factory=dict)  # by outcome and code
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_MS) + 1))
    total_ms: float = 0

    def add(self, other: "Usage") -> None:
        for ending, count in other.calls.items():
            self.calls[ending] = self.calls.get(ending, 0) + count
        self.buckets = [mine + theirs for mine, theirs in zip(self.buckets, other.buckets, strict=True)]
        self.total_ms += other.total_ms

    def quantile_ms(self, share: float) -> float:
        """An estimate, which takes the calls of a bucket as evenly spread over it."""
        rank, lower = share * sum(self.buckets), 0.0
        for bound, count in zip(BOUNDS_MS, self.buckets, strict=False):
            if count and rank <= count:
                return lower + (bound - lower) * rank / count
            rank, lower = rank - count, bound
        return lower


class Vitals(Struct, kw_only=True):
    id: str
    kind: str
    version: str
    secret_keys: list[str]  # their ids, as sealed values name them; the first seals
    current: bool
    position: int
    invokers: int  # those that this worker sees
    in_flight: int
    unstored_records: int
    uptime_seconds: float
    cpu_seconds: float
    memory_bytes: int
    sessions: int | None = None  # this and what follows, of an invoker alone
    max_sessions: int | None = None
    upstreams_down: int | None = None
    open_breakers: int | None = None


class Reading(Struct, kw_only=True):
    vitals: Vitals
    clients: dict[str, Usage]  # "" stands for no client: a composite as a whole, or a denial before any was found
    principals: dict[str, Usage]
    stored_records: int
    refused_commands: int
    failed_sign_ins: int


def total(usages: Iterable[Usage]) -> Usage:
    whole = Usage()
    for usage in usages:
        whole.add(usage)
    return whole
