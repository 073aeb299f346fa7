"""The paths that `ctx.module` gives."""

from __future__ import annotations

from torch import nn


def paths_by_identity(root: nn.Module) -> dict[int, str]:
    """Maps `id(module)` to its path. torch.compile's wrapper is not part of the user's model."""
    return {
        id(module): ".".join(part for part in path.split(".") if part != "_orig_mod")
        for path, module in root.named_modules()
    }
