"""Writing, compiling and caching native code."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sccnf.backends.native import jit
from sccnf.backends.native.emit import DOUBLES, I64, POINTER, Module, Variable
from sccnf.backends.native.targets import ARM64, X86_64, host


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCCNF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def summing(step, target=None):
    """sum(range(0, n, step))."""
    module = Module(target or host())
    with module.define("total", [I64], I64) as function:
        total = Variable(function.constant(I64, 0))
        with function.loop(0, function.parameters[0], step) as k:
            total.set(total.get() + k)
        function.finish(total.get())
    return module


def loaded(module):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*jit.load(module, ["total"]))


def test_threads_may_compile_functions_of_one_name_at_once(folder):
    steps = [1, 2, 3, 1, 2, 3, 4, 5]
    with ThreadPoolExecutor(4) as pool:
        functions = list(pool.map(lambda step: loaded(summing(step)), steps))
    assert [(f(100), f(0)) for f in functions] == [(sum(range(0, 100, step)), 0) for step in steps]


def test_code_is_compiled_once_for_each_text_and_processor(folder):
    jit.machine_code(summing(1, X86_64))
    (path,) = folder.iterdir()
    written = path.stat().st_ino
    jit.machine_code(summing(1, X86_64))
    assert path.stat().st_ino == written
    jit.machine_code(summing(2, X86_64))
    jit.machine_code(summing(1, ARM64))
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + code[:98:-1]])
def test_a_damaged_file_is_replaced_and_never_run(folder, damage):
    jit.machine_code(summing(7))
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert loaded(summing(7))(15) == 21 and path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert loaded(summing(7))(15) == 21


def test_lanes_outside_a_mask_neither_read_nor_write():
    module, lanes = Module(host()), host().lanes
    with module.define("reverse", [POINTER, POINTER, I64], None) as function:
        source, result, count = function.parameters
        lane = function.lane_numbers()
        values = function.load(DOUBLES, source.at(count - 1 - lane, "double"), lane < count, otherwise=-1)
        function.store(values, result, lane <= count)
        function.finish()
    reverse = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(*jit.load(module, ["reverse"]))
    source, result = np.array([1.0, 2, 3]), np.zeros(lanes)
    reverse(source.ctypes.data, result.ctypes.data, 3)
    assert result.tolist() == [3, 2, 1, -1] + [0] * (lanes - 4)
