"""Models how fast a device computes and moves bytes. Only the ratios of these figures steer a plan."""

from dataclasses import dataclass

import torch

from remat._torch import cuda


@dataclass(frozen=True)
class Flops:
    """The FLOPs that one kind of kernel does in a second, by the width of its operands."""

    double: float
    single: float
    half: float
    byte: float

    def of(self, dtype: torch.dtype) -> float:
        return {1: self.byte, 2: self.half, 4: self.single}.get(dtype.itemsize, self.double)


@dataclass(frozen=True)
class Rates:
    """The amount of each kind of work that a device does in a second."""

    matmul: Flops
    convolution: Flops
    depthwise: Flops  # a convolution with one channel to a group, which reuses little
    bandwidth: float  # bytes
    elements: float  # simple operations in a pointwise kernel
    draws: float  # random numbers
    fused_draws: float  # uniform ones, in generated code
    overlaps: bool  # whether a kernel computes while it waits for memory
    launch: float = 5e-6  # seconds for each kernel
    cores: int = 1  # of a CPU

    def seconds(self, computing: float, nbytes: int) -> float:
        """Returns the time of a kernel that computes for so long and moves so many bytes."""
        moving = nbytes / self.bandwidth
        return self.launch + (max(computing, moving) if self.overlaps else moving + computing)


def _for_any_dtype(flops: float) -> Flops:
    return Flops(flops, flops, flops, flops)


# Two x86 cores with AVX2, from timings of single kernels.
CPU = Rates(
    matmul=_for_any_dtype(9e10),
    convolution=_for_any_dtype(1.7e11),
    depthwise=_for_any_dtype(5e10),
    bandwidth=2.5e10,
    elements=3e10,
    draws=1.7e8,
    fused_draws=6e8,
    overlaps=False,
    cores=2,
)


@dataclass(frozen=True)
class Card:
    """The figures from a GPU's data sheet that its rates follow from."""

    capability: tuple[int, int]
    multiprocessors: int
    clock: float  # in hertz
    bandwidth: float  # bytes a second


H100 = Card((9, 0), 132, 1.98e9, 3.35e12)

# Dense FLOPs of one multiprocessor in one cycle: in float64, in float32, and on tensor cores in 16 bits.
# A card takes the last row that is not above its compute capability.
_PER_CYCLE = {
    (0, 0): (4, 256, 256),
    (7, 0): (64, 128, 1024),
    (7, 5): (4, 128, 1024),
    (8, 0): (128, 128, 2048),
    (8, 6): (4, 256, 1024),
    (9, 0): (256, 256, 4096),
    (10, 0): (128, 256, 8192),
    (12, 0): (4, 256, 1024),
}
# The shares of the data sheet's figures that good kernels are assumed to reach.
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 0.75, 0.9
_OPERATIONS_PER_DRAW = 40


def card_of(device: torch.device) -> Card:
    """Reads the figures of a CUDA device that is present."""
    card = torch.cuda.get_device_properties(device)
    transfers = 2 * 1e3 * card.memory_clock_rate  # two in each cycle, of a clock given in kHz
    return Card(
        (card.major, card.minor),
        card.multi_processor_count,
        1e3 * card.clock_rate or H100.clock,
        transfers * card.memory_bus_width / 8 or H100.bandwidth,
    )


def rates_of(card: Card) -> Rates:
    """Returns a card's rates under the present TF32 settings."""
    cycles = _OF_PEAK_FLOPS * card.multiprocessors * card.clock
    row = _PER_CYCLE[max(each for each in _PER_CYCLE if each <= card.capability)]
    double, single, half = (cycles * flops for flops in row)

    def on_tensor_cores(allows_tf32: bool) -> Flops:
        has_tf32 = allows_tf32 and card.capability >= (8, 0)
        return Flops(double, half / 2 if has_tf32 else single, half, 2 * half)

    matmul, convolution = map(on_tensor_cores, cuda.tf32_settings())
    elements = single / 2  # a fused multiply-add counts as two FLOPs
    draws = elements / _OPERATIONS_PER_DRAW
    bandwidth = _OF_PEAK_BANDWIDTH * card.bandwidth
    depthwise = _for_any_dtype(single / 4)
    return Rates(matmul, convolution, depthwise, bandwidth, elements, draws, draws, overlaps=True)
