"""Measures costs by timing each distinct library kernel once per device, and remembers them."""

import hashlib
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import fx

from remat import cache_files
from remat._torch import agree_across_ranks, cuda
from remat.cost import estimates
from remat.cost.probe import KernelProbe, TensorMeta, probe_of
from remat.device.model import DeviceModel

FORMAT_VERSION = 1

_REPEATS = 3
_CALIBRATION_ELEMENTS = {False: 2**22, True: 2**25}  # on a GPU, enough to outlast a launch


class Timings:
    """A cost model that measures what it can, and scales its estimates of the rest to match."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._profiles: dict[torch.device, dict[str, float]] = {}
        self._agreed: dict[KernelProbe, float | None] = {}

    def seconds(
        self, body: Sequence[fx.Node], reads: Sequence[fx.Node], model: DeviceModel, is_extern: bool
    ) -> float:
        """Returns a kernel's time. Only extern kernels can be timed, so the rest are estimated."""
        call = probe_of(body[-1], model.device) if is_extern else None
        measured = None if call is None else self._seconds(call)
        if measured is not None:
            return measured
        return estimates.seconds(body, reads, model.rates) * self._slowdown(model)

    def _slowdown(self, model: DeviceModel) -> float:
        """Returns real over modelled time for an op that only moves memory, as fused kernels do."""
        device = model.device
        operand = TensorMeta((_CALIBRATION_ELEMENTS[model.is_gpu],), (1,), torch.float32, device)
        measured = self._seconds(KernelProbe(torch.ops.aten.neg.default, ((operand,), {}), device))
        return measured * model.rates.bandwidth / (2 * operand.nbytes) if measured else 1

    def _seconds(self, call: KernelProbe) -> float | None:
        if call not in self._agreed:
            profile, key = self._profile(call.device), call.describe()
            own = profile.get(key) or _try_timing(call)
            self._agreed[call] = agreed = float(agree_across_ranks(key, str(own or 0))) or None
            if agreed is not None and profile.get(key) != agreed:
                profile[key] = agreed
                cache_files.write(self._path(call.device), FORMAT_VERSION, {"seconds": profile})
        return self._agreed[call]

    def _profile(self, device: torch.device) -> dict[str, float]:
        if device not in self._profiles:
            stored = (cache_files.read(self._path(device), FORMAT_VERSION) or {}).get("seconds")
            entries = stored.items() if isinstance(stored, dict) else ()
            self._profiles[device] = {k: v for k, v in entries if isinstance(v, float) and v > 0}
        return self._profiles[device]

    def _path(self, device: torch.device) -> Path:
        cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        is_cuda = device.type == "cuda"
        name = (torch.cuda.get_device_name(device), cuda.tf32_settings()) if is_cuda else cpu
        digest = hashlib.sha256(repr((name, torch.__version__)).encode()).hexdigest()[:16]
        return self._folder / f"costs-{device.type}-{digest}.json"


def _try_timing(call: KernelProbe) -> float | None:
    try:
        return call.try_out(lambda run: _time(run, call.device))
    except torch.OutOfMemoryError:
        return None


def _time(run: Callable[[], object], device: torch.device) -> float:
    samples = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        samples.append(time.perf_counter() - start)
    return min(samples[1:])
