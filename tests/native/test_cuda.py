"""Launching PTX: against a stand-in for the driver everywhere, and on a GPU if there is one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from sccnf.backends.native import cuda, grid
from sccnf.backends.native.elementary import FORMULAS, apply
from sccnf.backends.native.emit import I64, Module, Type
from sccnf.backends.native.targets import CUDA
from sccnf.errors import SccnfError
from tests.native.test_elementary import arguments, native, ulps


def filling():
    """A kernel of one block that writes a number plus the thread's."""
    module = Module(CUDA)
    with module.define("fill", [Type("ptr"), I64], None, "ptx_kernel") as function:
        address, number = function.parameters
        thread = function.lane_numbers()
        function.store((thread + number).to("double"), address.at(thread, "double"))
        function.finish()
    return module


class StandIn:
    """C functions with the driver's signatures, which record what they are given."""

    def __init__(self, launch_status=0):
        self.contexts, self.seen, self._message = [], {}, ctypes.create_string_buffer(b"out of resources")
        handle = POINTER(c_void_p)

        def write(target, value):
            target[0] = value
            return 0

        def push(context):
            self.contexts.append(context)
            return 0

        def load(module, image):
            self.seen["load"] = (self.contexts[-1], image)
            return write(module, 2**41)

        def find(function, module, name):
            self.seen["find"] = (module, name)
            return write(function, 2**42)

        def launch(*given):
            values = [ctypes.cast(given[9][k], POINTER(c_int64))[0] for k in range(2)]
            self.seen["launch"] = (self.contexts[-1], *given[:9], values, bool(given[10]))
            return launch_status

        def exported(function, *parameters):
            self.seen[function] = callback = CFUNCTYPE(c_int, *parameters)(function)
            return CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)  # untyped, as a library's functions are

        self.cuInit = exported(lambda flags: flags, c_uint)
        self.cuGetErrorString = exported(lambda _, text: write(text, ctypes.addressof(self._message)), c_int, handle)
        self.cuDeviceGet = exported(lambda device, index: write(device, 10 + index), POINTER(c_int), c_int)
        self.cuDevicePrimaryCtxRetain = exported(lambda context, device: write(context, 2**40 + device), handle, c_int)
        self.cuCtxPushCurrent_v2 = exported(push, c_void_p)
        self.cuCtxPopCurrent_v2 = exported(lambda context: write(context, self.contexts.pop()), handle)
        self.cuModuleLoadData = exported(load, handle, c_char_p)
        self.cuModuleGetFunction = exported(find, handle, c_void_p, c_char_p)
        self.cuLaunchKernel = exported(launch, c_void_p, *[c_uint] * 7, c_void_p, handle, handle)


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=2**43 + index))


def test_a_launch_reaches_the_driver_whole_in_the_context_and_stream_of_its_device(streams):
    library = StandIn()
    cuda.Kernel(filling(), "fill", torch.device("cuda", 1), cuda.Driver(library)).launch(5, 2**47, -3)
    context, image = library.seen["load"]
    assert context == 2**40 + 11 and b".entry fill" in image and library.seen["find"] == (2**41, b"fill")
    assert library.seen["launch"] == (context, 2**42, 5, 1, 1, CUDA.block, 1, 1, 0, 2**43 + 1, [2**47, -3], False)
    assert not library.contexts


def test_a_failed_launch_gives_its_cause_and_restores_the_context(streams):
    library = StandIn(launch_status=701)
    kernel = cuda.Kernel(filling(), "fill", torch.device("cuda", 0), cuda.Driver(library))
    with pytest.raises(SccnfError, match=r"cuLaunchKernel: out of resources \(CUDA error 701\)"):
        kernel.launch(1, 0, 0)
    assert not library.contexts


def test_a_kernel_runs_in_order_on_the_current_stream_of_any_thread(gpu):
    kernel = cuda.Kernel(filling(), "fill", gpu)

    def fill(number):
        with torch.cuda.stream(torch.cuda.Stream(gpu)):
            found = torch.zeros(CUDA.block, dtype=torch.float64, device=gpu)
            kernel.launch(1, found.data_ptr(), number)
            return (2 * found).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fill, range(4))) == [[2 * (n + k) for k in range(CUDA.block)] for n in range(4)]


@dataclass(frozen=True)
class Elementwise:
    name: str
    arity: int

    def write(self, point):
        point.store(apply(self.name, *(point.load("operands", k) for k in range(self.arity))), "result")


@pytest.mark.parametrize("name", FORMULAS)
def test_a_gpu_gives_the_elementary_functions_of_the_cpu(gpu, name):
    operands = arguments(name)
    given = torch.stack([torch.from_numpy(x) for x in operands])[:, None].to(gpu)
    result = torch.empty_like(given[0])
    grid.run(
        Elementwise(name, len(operands)), grid.Arguments(tuple(result.shape), {"operands": given, "result": result})
    )
    assert ulps(result[0].cpu().numpy(), native(name, *operands)).max() == 0
