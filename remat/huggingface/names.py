"""Names for backends, for accelerate, which takes only those in a list of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from remat.backend import Backend


def backend_name(backend: Backend) -> str:
    """Returns a name for what `remat_backend` has made, which `torch_compile_backend=` takes.

    So does `Accelerator(dynamo_backend=...)`. The name is known only in this process.
    """
    from accelerate.utils import DynamoBackend

    from remat._torch import dynamo
    from remat.backend import Backend

    if not isinstance(backend, Backend):
        raise TypeError(f"backend_name takes what remat_backend returns, not {backend!r}")
    name = f"remat_{len(torch.compiler.list_backends(exclude_tags=()))}"
    dynamo.register_backend(backend, name)
    member = str.__new__(DynamoBackend, name.upper())
    member._name_ = member._value_ = name.upper()
    DynamoBackend._value2member_map_[name.upper()] = member
    DynamoBackend._member_map_[name.upper()] = member  # where early Python 3.11 looks, to copy one
    return name
