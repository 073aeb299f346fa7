import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _lasting_workspaces():
    """cuBLAS's are made once for each thread, and are outside the budget."""
    layer = torch.nn.Linear(64, 64, device="cuda")
    layer(torch.ones(64, 64, device="cuda", requires_grad=True)).sum().backward()


@pytest.fixture
def small_card():
    """Lets the process allocate only so many more bytes."""

    def shrink(free):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + free
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield shrink
    torch.cuda.set_per_process_memory_fraction(1.0)
