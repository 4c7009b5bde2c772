"""Running a function of the IR's arrays on NumPy arrays."""

import numpy as np
import torch

import sccnf
from sccnf.backends.interpreter import Interpreter
from sccnf.backends.native.kernel import Kernel
from sccnf.backends.runtime import Runtime
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.ir.matrices import Library, Loops
from sccnf.compiler.ir.routine import trace

BACKENDS = {"native": (Kernel, Loops()), "torch": (Interpreter, Library()), "torch loops": (Interpreter, Loops())}


def run(function, inputs, backend):
    """``function(arrays, algebra)`` for each point along the first axis of the inputs, and of the results."""
    executor, algebra = BACKENDS[backend]
    routine = trace(lambda arrays: function(arrays, algebra), {key: np.shape(x)[1:] for key, x in inputs.items()}, {})
    tensors = {key: torch.tensor(np.reshape(x, (len(x), -1)).T.astype(float))[..., None] for key, x in inputs.items()}
    found = executor(routine, torch.device("cpu"))(tensors, {})
    return {key: x[..., 0].T.numpy().reshape(-1, *routine.outputs[key].shape) for key, x in found.items()}


def instance_of(source, backend="auto", constants=None, mask="faithful", device="cpu", **sizes):
    compilation = sccnf.compile_source(source, constants)._compilation
    return Runtime(compilation, torch.device(device), mask, backend=backend).at(ShapeSignature(tuple(sizes.items())))
