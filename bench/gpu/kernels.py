"""The cost model's figures, beside what the GPU and its links really do."""

import statistics
import tempfile

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from bench.harness import seconds
from remat.cost import estimates
from remat.device.model import model_of
from remat.graph import nodes
from remat.offload.storage import OffloadedStorage
from remat.passes import offload

HALF = torch.bfloat16
KERNELS = {
    "bfloat16 matmul": (torch.mm, HALF, [(8192, 2048), (2048, 8192)]),
    "thin bfloat16 matmul": (torch.mm, HALF, [(256, 2048), (2048, 8192)]),
    "misaligned bfloat16 matmul": (torch.mm, HALF, [(8192, 768), (768, 50257)]),
    "float32 matmul": (torch.mm, torch.float32, [(8192, 2048), (2048, 2048)]),
    "causal attention": (
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        HALF,
        [(4, 16, 2048, 128)],
    ),
    "convolution": (F.conv2d, HALF, [(128, 128, 30, 30), (128, 128, 3, 3)]),
    "depthwise convolution": (
        lambda x, weight: F.conv2d(x, weight, groups=96),
        HALF,
        [(128, 96, 62, 62), (96, 1, 7, 7)],
    ),
    "add": (torch.add, HALF, [(8192, 8192)] * 2),
    "gelu": (F.gelu, HALF, [(8192, 8192)]),
    "softmax": (lambda x: x.softmax(-1), torch.float32, [(8192, 32000)]),
    "dropout": (F.dropout, HALF, [(8192, 8192)]),
}


def cost_errors():
    """Returns each kernel's measured time as a ratio to the model's."""
    rates, found = model_of(torch.device("cuda", 0)).rates, {}
    for name, (function, dtype, shapes) in KERNELS.items():
        operands = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
        graph = make_fx(lambda *given, f=function: f(*given), tracing_mode="fake")(*operands).graph
        run = (n for n in graph.nodes if n.op == "call_function")
        run = (n for n in run if not nodes.is_view(n) and not nodes.is_part(n))
        predicted = sum(estimates.seconds([node], node.all_input_nodes, rates) for node in run)
        measured = _median_seconds(lambda f=function, given=operands: f(*given), repeats=10)
        found[name] = {"seconds": measured, "against the model": measured / predicted}
    return found


def offload_bandwidths():
    """Returns bytes a second, each way and for each tier, beside what the planner assumes."""
    data, found = torch.zeros(2**28, dtype=torch.uint8, device="cuda"), {}
    with tempfile.TemporaryDirectory() as folder:
        for tier, place, link in (("host", None, offload.PINNED), ("files", folder, offload.DRIVE)):
            parcel = OffloadedStorage(data, place)
            parcel.release()
            out = _median_seconds(lambda place=place: OffloadedStorage(data, place).release())
            back = _median_seconds(lambda parcel=parcel: parcel.fetch().wait())
            found[tier] = {
                "out": len(data) / out,
                "back": len(data) / back,
                "assumed": link.bandwidth,
            }
    return found


def _median_seconds(action, repeats=1):
    def finished():
        for _ in range(repeats):
            action()
        torch.cuda.synchronize()

    finished()
    return statistics.median(seconds(finished) for _ in range(5)) / repeats
