import pytest

from tests.cuda.values import CHECKS
from tests.support import needs_cuda, needs_values


@needs_cuda
@needs_values
@pytest.mark.parametrize("name", CHECKS)
def test_a_step_gives_what_eager_does(name):
    CHECKS[name]()
