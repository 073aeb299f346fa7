"""A kernel's scratch space is known for the contents that make it largest."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import measured_peak

ROWS, STARTS = torch.arange(5000) * 7 % 1000, torch.arange(0, 5000, 10)
FULL = torch.ones(1000, 64, dtype=torch.bool)

PROGRAMS = {
    "bags": lambda x: F.embedding_bag(ROWS, x, STARTS, mode="max").sin(),
    "mask": lambda x: x.index_put((FULL,), torch.ones(()), accumulate=True),
    "masked source": lambda x: x.masked_scatter(FULL, x.sin()),
    "size from data": lambda x: x[FULL],
    "conjugate": lambda x: torch.complex(x, x.sin()).exp().sum(0).abs(),
}


@pytest.mark.parametrize("name", PROGRAMS)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_reported_peak_holds(name):
    model = torch.nn.Linear(64, 1000, bias=False)
    model.forward = lambda unused: PROGRAMS[name](model.weight).sum()
    peak, report = measured_peak(model, None, budget="min")
    assert 0.9 * report.peak_bytes <= peak <= report.peak_bytes
