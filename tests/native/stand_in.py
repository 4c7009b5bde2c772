"""A GPU's code, run on this machine."""

import ctypes
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from sccnf.backends.native import jit
from sccnf.backends.native.emit import Module
from sccnf.backends.native.targets import CUDA, WARP, host

SHUFFLE = ctypes.CFUNCTYPE(*[ctypes.c_int32] * 6)


class ThreadByThread:
    """The kernel gets more arguments: the thread's place, and a function that swaps a number within its warp."""

    def __init__(self, module, name, device):
        own, first = Module(host()), "i32 %tid, i32 %ctaid, i32 %nctaid, ptr %shuffle, "
        for key, text in module.definitions.items():
            text = re.sub(r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"add i32 %\1, 0", text)
            text = text.replace("@llvm.nvvm.shfl.sync.bfly.i32(", "%shuffle(i32 %tid, ")
            own.definitions[key] = text.replace(f"ptx_kernel void @{name}(", f"void @{name}({first}")
        (self._address,) = jit.load(own, [name])
        self._has_shuffles = "shfl" in str(module)

    def launch(self, blocks, *arguments):
        kinds = [*[ctypes.c_int32] * 3, SHUFFLE, *[ctypes.c_int64] * len(arguments)]
        function = ctypes.CFUNCTYPE(None, *kinds)(self._address)
        offered, barrier = {}, threading.Barrier(WARP, timeout=30)

        @SHUFFLE
        def shuffle(thread, _mask, number, distance, _last):
            offered[thread] = number
            barrier.wait()
            found = offered[thread ^ distance]
            barrier.wait()
            return found

        def run(place):
            block, thread = divmod(place, CUDA.block)
            function(thread, block, blocks, shuffle, *arguments)

        with ThreadPoolExecutor(WARP) as pool:
            in_turn = pool.map if self._has_shuffles else map
            for first in reversed(range(0, blocks * CUDA.block, WARP)):
                list(in_turn(run, range(first, first + WARP)))
