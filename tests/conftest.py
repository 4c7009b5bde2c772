import os
from pathlib import Path

import pytest
import torch

# Compiled code goes beside pytest's own cache, and not into the user's.
os.environ.setdefault("SCCNF_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "native"))
torch.set_num_threads(1)  # the tests run in parallel processes instead


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Lets `-m gpu` choose the tests that take that fixture."""
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference():
    """The folder of published data and answers, which is not part of the project."""
    folder = os.environ.get("SCCNF_REFERENCE")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SCCNF_REFERENCE does not name a folder of published reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def native_gpu(gpu, monkeypatch):
    """A GPU that runs native code whatever the environment says."""
    monkeypatch.setenv("SCCNF_NATIVE_GPU", "1")
    return gpu
