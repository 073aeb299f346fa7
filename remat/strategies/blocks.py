"""Finds the repeated blocks of a model."""

from __future__ import annotations

from collections import Counter

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules with weights that share a container with others of their class.

    Stages that only hold such blocks, as a ResNet's do, give way to the blocks themselves.
    """
    blocks = list(dict.fromkeys(_outermost(model, _repeated_classes(model))))
    if not blocks:
        raise ValueError(
            f"{type(model).__name__} has no repeated blocks in a ModuleList or Sequential. "
            "Pass them yourself: config.apply(model, blocks=[...])."
        )
    composite = [block for block in blocks if any(True for _ in block.children())]
    return composite if 2 * _weights(composite) >= _weights(blocks) else blocks


def _repeated_classes(model: nn.Module) -> set[type]:
    members: Counter[tuple[nn.Module, type]] = Counter()
    for container in model.modules():
        if isinstance(container, _CONTAINERS):
            for child in container.children():
                members[container, type(child)] += _weights([child]) > 0
    return {kind for (_, kind), count in members.items() if count > 1}


def _outermost(module: nn.Module, repeated: set[type]) -> list[nn.Module]:
    blocks = []
    for child in module.children():
        listed = isinstance(module, _CONTAINERS) and type(child) in repeated
        callable_block = listed and not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        inner = _outermost(child, repeated)
        blocks += [child] if callable_block and not _is_stage(child, inner) else inner
    return blocks


def _is_stage(module: nn.Module, inner: list[nn.Module]) -> bool:
    """Returns whether nearly all of a module is blocks that are more than a row of plain layers."""
    deep = all(_has_own_logic(block) for block in inner)
    return bool(inner) and deep and _weights(inner) >= 0.9 * _weights([module])


def _has_own_logic(module: nn.Module) -> bool:
    weighted = [m for m in module.modules() if any(p.dim() > 1 for p in m.parameters(False))]
    return len(weighted) > 1 and not isinstance(module, nn.Sequential)


def _weights(modules: list[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
