"""Makes the mixed-precision casts that FSDP2, before 2.13, leaves out of a replay during backward.

See https://github.com/pytorch/pytorch/issues/159359.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_FORGETS_CASTS = torch.__version__ < "2.13"


def forgetful(modules: Iterable[nn.Module]) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp") if _FORGETS_CASTS else None
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


@contextlib.contextmanager
def casting(modules: Iterable[Any]) -> Iterator[None]:
    """Adds hooks that make the casts, to the modules that `forgetful` has picked out."""
    with contextlib.ExitStack() as hooks:
        for module in modules:
            policy = module._get_fsdp_state()._mp_policy
            if policy.cast_forward_inputs and policy.param_dtype:
                cast = functools.partial(_cast_inputs, policy.param_dtype)
                hooks.push(module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True))
            if policy.output_dtype:
                cast = functools.partial(_cast_output, policy.output_dtype)
                hooks.push(module.register_forward_hook(cast))
        yield


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(dtype, output)


def _cast(dtype: torch.dtype, values: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, values)
