"""Running PTX on a GPU through NVIDIA's driver, in the context and on the stream that torch uses."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_uint, c_void_p
from functools import cache
from typing import Any

import torch

from sccnf.backends.native import jit
from sccnf.backends.native.emit import Module
from sccnf.errors import SccnfError

#: The parameters of the driver's functions. Each returns 0 or the number of an error.
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    # The function, the grid's three sizes, the block's three, shared bytes, the stream, arguments and options.
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


class Driver:
    """The CUDA driver's library, whose errors become exceptions."""

    def __init__(self, library: Any) -> None:
        self._functions = {name: getattr(library, name) for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        status = self._functions[name](*arguments)
        if status:
            message = c_char_p()
            self._functions["cuGetErrorString"](status, byref(message))
            cause = (message.value or b"unknown error").decode()
            raise SccnfError(f"the GPU's driver failed in {name}: {cause} (CUDA error {status})")


@cache
def installed_driver() -> Driver:
    try:
        return Driver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError as error:
        raise SccnfError(f"cannot load NVIDIA's driver: {error}") from error


class Kernel:
    """The ``ptx_kernel`` of this name in a module for CUDA, loaded on one GPU for as long as the process runs."""

    def __init__(self, module: Module, name: str, device: torch.device, driver: Driver | None = None) -> None:
        self._driver = driver or installed_driver()
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._threads = module.target.block
        self._context, self._function = c_void_p(), c_void_p()
        handle, loaded = c_int(), c_void_p()
        self._driver.call("cuDeviceGet", byref(handle), self._index)
        self._driver.call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        with self._in_context():
            self._driver.call("cuModuleLoadData", byref(loaded), jit.machine_code(module))
            self._driver.call("cuModuleGetFunction", byref(self._function), loaded, name.encode())

    def launch(self, blocks: int, *arguments: int) -> None:
        """Queue the kernel on torch's current stream, without waiting for it.

        Each argument is an i64, or a pointer from ``Tensor.data_ptr``. A tensor that was made on this stream may be
        dropped straight afterwards, since torch gives its memory only to later work on the same stream.
        """
        if not blocks:
            return
        values = [c_int64(argument) for argument in arguments]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch.cuda.current_stream(self._index).cuda_stream
        sizes = (blocks, 1, 1, self._threads, 1, 1)
        with self._in_context():
            self._driver.call("cuLaunchKernel", self._function, *sizes, 0, stream, addresses, None)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The calling thread may have no context, or that of another GPU."""
        self._driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))
