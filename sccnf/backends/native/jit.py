"""From LLVM's assembly language to running code, by way of the user's cache of compiled modules."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from sccnf.backends.native.emit import Module
from sccnf.backends.native.targets import Target

_DIGEST_BYTES = 32
_LOCK = threading.RLock()  # LLVM's context serves one thread at a time
_LOADED: list[object] = []  # code stays in memory for as long as the process runs


def cache_folder() -> Path:
    """Where compiled code is kept: `SCCNF_CACHE`, or else the system's folder for the user's caches."""
    return Path(os.environ.get("SCCNF_CACHE") or platformdirs.user_cache_path("sccnf", appauthor=False))


def machine_code(module: Module) -> bytes:
    """An object file for a CPU, or PTX for a GPU. The same text for the same processor is compiled only once."""
    text = str(module)
    key = hashlib.sha256(f"{llvmlite.__version__} {module.target}\n{text}".encode()).hexdigest()
    path = cache_folder() / f"{key}.code"
    code = _read_cached(path)
    if code is None:
        code = _compile(text, module.target)
        _write_cached(path, code)
    return code


def load(module: Module, names: Sequence[str]) -> list[int]:
    """The addresses of some functions of a module for this machine. ctypes releases the GIL when it calls them."""
    code = machine_code(module)
    with _LOCK:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            library.export_symbol(name)
        linked = library.link(_linker(module.target), f"sccnf{len(_LOADED)}")
        _LOADED.append(linked)
        return [linked[name] for name in names]


def _compile(text: str, target: Target) -> bytes:
    with _LOCK:
        machine = _target_machine(target)
        parsed = llvm.parse_assembly(text)
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        # The code is already vectorised and inlined, so a few passes do as well as LLVM's whole pipeline.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        return machine.emit_assembly(parsed).encode() if target.is_gpu else machine.emit_object(parsed)


@cache
def _target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(target.triple)
    if target.is_gpu:
        return kind.create_target_machine(cpu=target.cpu, features=target.features)
    return kind.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True)


@cache
def _linker(target: Target) -> object:
    return llvm.create_lljit_compiler(_target_machine(target), suppress_errors=True)


def _read_cached(path: Path) -> bytes | None:
    """A file starts with the digest of its code, so that a damaged one is compiled again and never run."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write_cached(path: Path, code: bytes) -> None:
    """A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
