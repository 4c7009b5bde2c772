"""The processors that native code is made for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A processor, and how the work is laid out on it.

    Attributes:
        lanes: The points that one instruction handles: several on a CPU, and one for each thread of a GPU.
        block: The points that run together and lie side by side in memory. On a CPU these are its lanes.
    """

    triple: str
    cpu: str
    features: str
    lanes: int
    block: int

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")


X86_64 = Target("x86_64-unknown-linux-gnu", "haswell", "", lanes=8, block=8)
ARM64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=8, block=8)
CUDA = Target("nvptx64-nvidia-cuda", "sm_70", "+ptx70", lanes=1, block=128)
WARP = 32  # threads of a GPU that share each instruction


@cache
def host() -> Target:
    """This machine. Its lanes fill at least two vector registers, so that one works while the other waits."""
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), lanes, lanes)
