"""Loads the library from the build folder that OFFGRID_BUILD names."""

import os
from pathlib import Path

import pytest
import torch

BUILD = Path(os.environ["OFFGRID_BUILD"]).resolve()
torch.ops.load_library(BUILD / "lib" / "liboffgrid.so")


@pytest.fixture(scope="session", autouse=True)
def empty_compiler_cache(tmp_path_factory):
    """The compiler's cache does not notice that the library has changed."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture
def build():
    return BUILD


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not can_use_cuda():
        assert os.environ.get("OFFGRID_REQUIRE_CUDA") != "1", "there is no GPU, or no CUDA build"
        pytest.skip("no GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def can_use_cuda():
    # Only a CUDA build has this op.
    return torch.cuda.is_available() and hasattr(torch.ops.offgrid_runtime, "raise_fault")
