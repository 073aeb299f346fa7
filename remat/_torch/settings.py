"""The settings of Inductor and of the libraries under it that bear on a step's memory."""

import contextlib
import difflib
from collections.abc import Collection
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config

from remat._torch import ambient
from remat.errors import RematError

_config: Any = torch._inductor.config

# Inductor times padded matmuls as it compiles, and each kernel's launch settings as it first runs. The
# first takes whole stand-ins, and the second copies of operands and a buffer as large as the L2 cache.
_NO_BENCHMARKS = {
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "test_configs.force_filter_reduction_configs": True,
}
_AUTOTUNING = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise"),
    "coordinate_descent_tuning",
)
_OTHER_WRAPPERS = ("cpp_wrapper", "fx_wrapper")
_PASSES = (
    *("joint_custom_pre_pass", "joint_custom_post_pass"),
    *("post_grad_custom_pre_pass", "post_grad_custom_post_pass"),
    *("_pre_fusion_custom_pass", "_post_fusion_custom_pass"),
)


def from_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns Inductor's settings for torch.compile's `options`, which may have a "mode" among them."""
    named = {name.replace("-", "_"): value for name, value in options.items()}
    try:
        of_the_mode = torch._inductor.list_mode_options(named.pop("mode", None) or "default")
        settings = {**of_the_mode, **named}
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    for name in settings.keys() - _config._config.keys():
        known = [*_config._config, "budget", "policy", "slicing"]
        nearest = difflib.get_close_matches(name, known, 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest and nearest != [name] else ""
        raise ValueError(
            f"{name!r} is not an option of Inductor's.{hint} remat's own are arguments of "
            'remat_backend, or options of backend="remat".'
        )
    return settings


def applied(settings: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return _config.patch(settings)


def for_a_budget_on_a_gpu(chosen: Collection[str]) -> dict[str, Any]:
    """Returns the settings under which Inductor takes no memory beyond the generated code's.

    Of those that the user has `chosen`, only CUDA graphs are overruled.
    """
    unchosen = {name: value for name, value in _NO_BENCHMARKS.items() if name not in chosen}
    return {"triton.cudagraphs": False} | ({} if autotunes() else unchosen)


def autotunes() -> bool:
    return any(getattr(_config, name) for name in _AUTOTUNING)


def uses_cuda_graphs() -> bool:
    return bool(_config.triton.cudagraphs)


def draws_as_eager() -> bool:
    """Returns whether Inductor leaves random ops to PyTorch's own kernels."""
    return bool(_config.fallback_random)


def refuse_other_wrappers() -> None:
    """Raises unless Inductor writes its wrapper in Python, which alone the audit can follow."""
    for name in _OTHER_WRAPPERS:
        if getattr(_config, name):
            raise RematError(
                f"Inductor's {name} setting hides the allocations from which remat reads a step's "
                f'peak. Turn {name} off, or pass compiler="aten".'
            )


def library_settings() -> tuple[bool, ...]:
    """Returns the switches that change which of a library's kernels an op runs."""
    cudnn = torch.backends.cudnn
    deterministic = torch.are_deterministic_algorithms_enabled()
    on_the_cpu = torch._C._get_mkldnn_enabled()
    return deterministic, cudnn.enabled, cudnn.deterministic, cudnn.benchmark, on_the_cpu


def global_state() -> tuple[Any, ...]:
    """Returns the settings outside a graph that change what Inductor makes of it."""
    passes = (getattr(_config, name) for name in _PASSES)
    return (
        (torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision),  # type: ignore[attr-defined]
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        library_settings(),
        ambient.StateSnapshot(ambient.settings(())).values,
        [each.uuid() if hasattr(each, "uuid") else bool(each) for each in passes],
        *map(_plain_settings, (_config, torch._functorch.config)),
    )


def _plain_settings(config: Any) -> list[tuple[str, Any]]:
    settings = config.save_config_portable().items()
    return sorted(pair for pair in settings if isinstance(pair[1], (bool, int, float, str)))
