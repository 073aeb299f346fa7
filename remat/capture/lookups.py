"""Tells Dynamo that a lookup has one index for each row, where it sees two unrelated sizes.

`gather` allows fewer indices than rows, so logits and labels of varying length get a symbol each. A loop
can slice the two together only if a guard makes those equal.
"""

import torch
from torch import fx

from remat._torch import aot, dynamo


def tie_indices_to_rows(gm: fx.GraphModule) -> None:
    """Adds the guards, so it has to be called while Dynamo compiles."""
    for node in gm.graph.nodes:
        if node.target not in ("gather", torch.gather):
            continue
        given = dict(zip(("input", "dim", "index"), node.args, strict=False)) | dict(node.kwargs)
        table, index = (dynamo.example_of(given[name]) for name in ("input", "index"))
        if isinstance(dim := given["dim"], int) and table.dim() == index.dim() > 0:
            for other in set(range(table.dim())) - {dim % table.dim()}:
                aot.guard_or_false(table.shape[other] == index.shape[other])
