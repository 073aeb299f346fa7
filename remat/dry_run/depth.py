"""Traces a deep model by its first few blocks, and puts the others back into the traced split.

Tracing takes time for each block, but blocks that are alike all come to the same piece.
"""

import copy
from dataclasses import replace

import torch
from torch import fx, nn

from remat._torch import dynamo, tree_map_only
from remat.capture.remap import FqnRemap
from remat.dry_run.adapters import on_meta
from remat.runtime.split import PieceCall, Split

_KEPT = 4  # blocks: the first and the last may differ in what they read, and two show the pattern
_DEEP = 12


def shortened(model: nn.Module) -> tuple[nn.Module, dict[str, int]]:
    """Returns a copy with its long lists of like blocks cut short, and the length of each by path."""
    lengths: dict[str, int] = {}
    for path, blocks in model.named_modules():
        is_long = type(blocks) is nn.ModuleList and len(blocks) >= _DEEP
        if is_long and not path.startswith(tuple(f"{outer}." for outer in lengths)):
            kinds = [_kind(block) for block in blocks.children()]
            if len(kinds) == len(blocks) and _differ_only_in_number(kinds):
                lengths[path] = len(kinds)
    twin = on_meta(model) if lengths else model
    for path in lengths:
        del twin.get_submodule(path)[_KEPT:]  # type: ignore[operator]
    return twin, lengths


def _kind(block: nn.Module) -> list[object]:
    """Returns what a block's graph depends on: its classes, its settings, and its tensors' types."""
    found: list[object] = []
    for module in block.modules():
        found.append(type(module))
        found += (v for v in vars(module).values() if isinstance(v, (int, float, str, type(None))))
    tensors = *block.parameters(), *block.buffers()
    return found + [(each.shape, each.dtype, each.requires_grad) for each in tensors]


def _differ_only_in_number(kinds: list[list[object]]) -> bool:
    numbers = tuple(range(len(kinds)))
    columns = zip(*kinds, strict=False)
    return len(set(map(len, kinds))) == 1 and all(len(set(c)) == 1 or c == numbers for c in columns)


def deepened(split: Split, path: str, length: int) -> Split | None:
    """Returns the split of the model whose list has its whole length, or None if that is unclear."""
    third = f"{path}.{_KEPT - 2}"
    found = [i for i, piece in enumerate(split.pieces) if [third] == _destinations(piece)]
    if len(found) != 1 or not _is_a_link(split, at := found[0]):
        return None
    before, template = split.pieces[at - 1 : at + 1]
    pieces, inputs, annotations = (
        split.pieces[: at + 1],
        list(split.inputs),
        dict(split.annotations),
    )
    for number in range(_KEPT - 1, length - 1):
        nodes = dict(zip(before.makes, pieces[-1].makes, strict=True))
        own = [node for node in template.reads if node not in before.reads and node not in nodes]
        nodes |= {node: _like(node, shares_storage=True) for node in own}
        inputs += [nodes[node] for node in own]
        makes = [_like(node, shares_storage=False) for node in template.makes]
        remap = _renumbered(template.remap, third, f"{path}.{number}")
        move = FqnRemap(((third, f"{path}.{number}"),))
        for old, new in zip(template.makes, makes, strict=True):
            annotations[new] = replace(annotations[old], module=move.path(annotations[old].module))
        reads = [nodes.get(node, node) for node in template.reads]
        pieces.append(PieceCall(template.graph, remap, reads, makes))
    nodes = dict(zip(template.makes, pieces[-1].makes, strict=True))
    last = f"{path}.{_KEPT - 1}", f"{path}.{length - 1}"
    for piece in split.pieces[at + 1 :]:
        reads = [nodes.get(node, node) for node in piece.reads]
        pieces.append(piece._replace(remap=_renumbered(piece.remap, *last), reads=reads))
        for node in annotations.keys() & piece.makes:
            module = FqnRemap((last,)).path(annotations[node].module)
            annotations[node] = replace(annotations[node], module=module)
    return Split(pieces, inputs, split.outputs, annotations)


def _destinations(piece: PieceCall) -> list[str]:
    return [new for _, new in piece.remap.moves]


def _is_a_link(split: Split, at: int) -> bool:
    """Returns whether a piece repeats the one before it, and passes its results only to the next."""
    before, piece = split.pieces[at - 1 : at + 1]
    own = set(piece.reads) - set(before.reads) - set(before.makes)
    return (
        before.graph is piece.graph
        and own <= set(split.inputs)
        and all(
            split.readers[node] == [at + 1] and node not in split.outputs for node in piece.makes
        )
    )


def _renumbered(remap: FqnRemap, old: str, new: str) -> FqnRemap:
    moves = {old: new} | {start: new if end == old else end for start, end in remap.moves}
    return FqnRemap(tuple(moves.items()))


def _like(node: fx.Node, *, shares_storage: bool) -> fx.Node:
    """Returns a node of no graph, whose value has the same sizes."""

    def another(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor).requires_grad_(tensor.requires_grad)

    twin, value = fx.Graph().placeholder(node.name), dynamo.example_of(node)
    twin.meta = copy.copy(node.meta)
    dynamo.set_example(
        twin, value if shares_storage else tree_map_only(torch.Tensor, another, value)
    )
    return twin
