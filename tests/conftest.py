import gc

import pytest
import torch

from tests.cuda import dry
from tests.slow import SLOW

if dry.is_active():
    dry.prepare()


def pytest_itemcollected(item):
    if item.nodeid in SLOW:
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device: see `make test-cuda`")


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.compiler.reset()
    # Each measured step starts with a collection, which would walk all that has been imported.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked
