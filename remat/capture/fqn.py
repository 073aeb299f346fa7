"""The `named_modules()` path of the module that a Dynamo node belongs to."""

from __future__ import annotations

import ast
import re
from typing import Any

from torch import fx, nn

from remat._torch import dynamo
from remat.policy.fqn import calling_modules, paths_by_identity, textual_path

_VARIABLE = re.compile(r"\b([LG])\['([^']+)'\]")
_ACCESS = re.compile(r"\[(-?\d+|'[^']*')\]|\.(\w+)")


class FqnResolver:
    """Looks modules up by identity, since Dynamo's own paths follow slices and aliases."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = _Tree(model) if model is not None else None
        # A graph's own ops have no module stack. They are those of the module being called.
        self._callers = [(id(module), "") for module in reversed(calling_modules())]
        self._trees: dict[int, _Tree] = {}
        self._roots: dict[str, _Tree | None] = {}

    def known(self) -> list[str]:
        return [
            path for tree in (self._model, *self._trees.values()) if tree for path in tree.types
        ]

    def of(self, node: fx.Node) -> str:
        """From `model=`, else from the compiled module, else from the outermost module called."""
        stack = _stack(node)
        root = self._root_of(stack[0][1]) if stack else None
        for tree, around in ((self._model, self._callers + stack), (root, stack)):
            for identity, _ in reversed(around):
                if tree and identity in tree.paths:
                    return tree.paths[identity]
        return textual_path([source for _, source in stack])

    def within(self, node: fx.Node, depth: int, owner_type: type | None) -> str:
        """For a region that starts at this depth of the stack.

        Paths start at the nearest module of its owner's type, or else at the outermost one it calls.
        """
        stack = _stack(node)[depth:]
        tree = self._root_of(stack[0][1]) if stack else None
        if tree is None or stack[0][0] not in tree.paths:
            return textual_path([source for _, source in stack])
        parts = tree.paths[stack[0][0]].split(".")
        ancestors = [".".join(parts[:length]) for length in range(len(parts) - 1, -1, -1)]
        root = next(
            (path for path in ancestors if tree.types.get(path, ()) is owner_type), ".".join(parts)
        )
        prefix = f"{root}.".lstrip(".")
        inside = (tree.paths.get(identity, "") for identity, _ in reversed(stack))
        return next((p.removeprefix(prefix) for p in inside if p and p.startswith(prefix)), "")

    def _root_of(self, source: str) -> _Tree | None:
        if source not in self._roots:
            root = _first_module(source)
            if root is not None and id(root) not in self._trees:
                self._trees[id(root)] = _Tree(root)
            self._roots[source] = self._trees.get(id(root))
        return self._roots[source]


class _Tree:
    def __init__(self, root: nn.Module) -> None:
        self.paths = paths_by_identity(root)
        self.types = {self.paths[id(module)]: type(module) for module in root.modules()}


def _first_module(source: str) -> nn.Module | None:
    """The first module on a path such as `L['args'][0].model.layers.3`."""
    variable = _VARIABLE.search(source)
    if not variable:
        return None
    value: Any = dynamo.frame_variable(variable[1], variable[2])
    position = variable.end()
    while not isinstance(value, nn.Module) and (access := _ACCESS.match(source, position)):
        try:
            value = value[ast.literal_eval(access[1])] if access[1] else getattr(value, access[2])
        except (AttributeError, LookupError, TypeError):
            return None
        position = access.end()
    return value if isinstance(value, nn.Module) else None


def _stack(node: fx.Node) -> list[tuple[int, str]]:
    entries = (node.meta.get("nn_module_stack") or {}).items()
    keyed = [(key.partition("@")[0], source) for key, (source, _) in entries]
    return [(int(key) if key.isdecimal() else 0, source) for key, source in keyed]
