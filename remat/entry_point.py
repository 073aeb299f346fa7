"""What PyTorch imports when it first looks up the backend named "remat"."""

from remat._torch.calls import watch_compiled_calls
from remat.registered import registered

__all__ = ["registered"]

watch_compiled_calls()
