"""The limits on shards, threads and memory."""

from dataclasses import dataclass, field

from sccnf.data.samples import SETS_READ_AT_ONCE, SampleLimits
from sccnf.errors import SccnfError


@dataclass(frozen=True)
class Limits:
    """How a table is cut into shards, and how much of it is held at once.

    Work is counted in elements of the density that one draw touches, summed over a shard's data sets.

    Attributes:
        shard_sets: The most data sets in a shard. The table is read in blocks of this many.
        shard_work: The most work in a shard. It takes some seconds, which is all that a kill costs.
        shard_draws: The most drawn numbers in a shard, so that they fit in memory.
        fewest_shards: A short table is cut into this many shards, to give every thread some.
        least_work: No shard is made smaller than this for the sake of threads.
        fewest_sets: No shard is made smaller than this for the sake of time or threads.
        gpu_factor: Shards are this many times as large on a GPU.
        most_threads: The most shards that are answered at once.
        memory_bytes: The most that results may take in memory.
        sample: The size of the table's sample that a guide is trained on.
    """

    shard_sets: int = SETS_READ_AT_ONCE
    shard_work: int = 2**19
    shard_draws: int = 2**24
    fewest_shards: int = 4
    least_work: int = 2**16
    fewest_sets: int = 16
    gpu_factor: int = 16
    most_threads: int = 64
    memory_bytes: int = 8 * 2**30
    sample: SampleLimits = field(default_factory=SampleLimits)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "sample" and not (isinstance(value, int) and value >= 1):
                raise SccnfError(f"the limit `{name}` must be a whole number of at least 1, not {value!r}")


DEFAULT_LIMITS = Limits()
