"""Finds `ctx.module`: the fully qualified name of the module that runs an op, as in `named_modules()`.

Modules are looked up by identity where they can be, since Dynamo's own paths follow slices and aliases.
A graph that another backend traces has only those paths, and there the name is read from their text.
"""

import ast
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx, nn

from remat._torch import autograd

_VARIABLE = re.compile(r"\b([LG])\['([^']+)'\]")
_ACCESS = re.compile(r"\[(-?\d+|'[^']*')\]|\.(\w+)")


class FqnResolver:
    """Names modules, in an eager call or in the graph whose `frame_variable`s Dynamo is tracing."""

    def __init__(
        self,
        model: nn.Module | None = None,
        frame_variable: Callable[[str, str], Any] | None = None,
    ) -> None:
        self._model, self._frame_variable = model, frame_variable
        # A graph's own ops have no module stack. They are those of the module being called.
        self._callers = list(map(id, calling_modules())) if frame_variable else []
        self._paths: dict[int, dict[int, str]] = {}
        self._typed: dict[tuple[int, type | None], list[str]] = {}
        self._roots: dict[str, nn.Module | None] = {}

    def known(self) -> list[str]:
        """Returns every name under the roots that have been seen."""
        roots = (root for root in (self._model, *self._roots.values()) if root is not None)
        return [path for root in roots for path in self._under(root).values()]

    def of_call(self, modules: Sequence[nn.Module], root: nn.Module | None) -> str:
        """Names the innermost of the modules being called, from `root` or else from the outermost."""
        identities = list(map(id, modules))
        return self._first((each, identities) for each in (root, *modules[-1:])) or ""

    def of_node(self, node: fx.Node) -> str:
        """Names a node's module from `model=`, else from the outermost module that the graph calls."""
        identities, sources = _stack(node)
        root = self._root_of(sources[0]) if sources else None
        inside = identities[::-1]
        path = self._first([(self._model, inside + self._callers), (root, inside)])
        return textual_path(sources) if path is None else path

    def within(self, node: fx.Node, depth: int, owner_type: type | None) -> str:
        """Names a node's module for a region that starts at this depth of the module stack.

        Paths start at the nearest module of its owner's type, or else at the outermost one it calls.
        """
        identities, sources = _stack(node, depth)
        root = self._root_of(sources[0]) if sources else None
        if root is None or identities[0] not in (paths := self._under(root)):
            return textual_path(sources)
        first = paths[identities[0]]
        owners = self._of_type(root, owner_type)
        around = (path for path in owners if first.startswith(f"{path}.") or not path)
        prefix = f"{max(around, key=len, default=first)}.".lstrip(".")
        inside = (paths.get(identity, "") for identity in reversed(identities))
        return next((p.removeprefix(prefix) for p in inside if p and p.startswith(prefix)), "")

    def _first(self, searches: Iterable[tuple[nn.Module | None, list[int]]]) -> str | None:
        """Returns the name of the first module that is under the root which it is paired with."""
        trees = ((self._under(root), ids) for root, ids in searches if root is not None)
        return next((paths[each] for paths, ids in trees for each in ids if each in paths), None)

    def _under(self, root: nn.Module) -> dict[int, str]:
        if id(root) not in self._paths:
            self._paths[id(root)] = paths_by_identity(root)
        return self._paths[id(root)]

    def _of_type(self, root: nn.Module, kind: type | None) -> list[str]:
        if (key := (id(root), kind)) not in self._typed:
            self._typed[key] = [self._under(root)[id(m)] for m in root.modules() if type(m) is kind]
        return self._typed[key]

    def _root_of(self, source: str) -> nn.Module | None:
        if source not in self._roots and self._frame_variable:
            self._roots[source] = _first_module(source, self._frame_variable)
        return self._roots.get(source)


def paths_by_identity(root: nn.Module) -> dict[int, str]:
    """Maps `id(module)` to its path. torch.compile's wrapper is not part of the user's model."""
    parts = {id(module): path.split(".") for path, module in root.named_modules()}
    return {key: ".".join(p for p in path if p != "_orig_mod") for key, path in parts.items()}


def module_calls(frame: types.FrameType | None) -> list[types.FrameType]:
    """Returns the frames of the modules being called, innermost first."""
    calls = []
    while frame is not None:
        if frame.f_code is autograd.MODULE_CALL:
            calls.append(frame)
        frame = frame.f_back
    return calls


def calling_modules() -> list[nn.Module]:
    """Returns the modules that this thread is in the middle of calling, innermost first."""
    return [call.f_locals["self"] for call in module_calls(sys._getframe())]


def textual_path(stack: Sequence[str]) -> str:
    """Returns the path from the first to the last module in a stack of Dynamo's sources."""
    if not stack or not stack[-1].startswith(stack[0]):
        return ""
    rest = stack[-1][len(stack[0]) :].replace("._modules", "")
    return ".".join(re.findall(r"[^.\[\]']+", rest))


def textual_path_within(around: list[Any], stack: list[Any], owner_type: type | None) -> str:
    """Does what `FqnResolver.within` does, from the (source, class) of each module being called."""
    paths = [path for path, _ in stack[len(around) :]]
    if not paths or owner_type is None:
        return textual_path(paths)
    owners = [path for path, kind in around[-1:] if kind is owner_type]
    parent = paths[0].rstrip("0123456789").rstrip(".").rpartition(".")[0]
    return textual_path([next((p for p in owners if paths[0].startswith(p)), parent), *paths])


def call_with(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Stands in for a region's function, which may have keywords named like `checkpoint`'s own."""
    return function(*args, **kwargs)


def owner_of(function: Any, args: Sequence[Any]) -> nn.Module | None:
    """Returns the module that a region's paths start from: its function, or the `self` of that."""
    if function is call_with:
        return owner_of(args[0], args[1])
    if isinstance(function, nn.Module):
        return function
    if isinstance(function, functools.partial):
        return owner_of(function.func, (*function.args, *args))
    if isinstance(function, types.MethodType):
        return function.__self__ if isinstance(function.__self__, nn.Module) else None
    return args[0] if args and isinstance(args[0], nn.Module) else None


def _first_module(source: str, frame_variable: Callable[[str, str], Any]) -> nn.Module | None:
    """Returns the first module on a path such as `L['args'][0].model.layers.3`."""
    variable = _VARIABLE.search(source)
    if not variable:
        return None
    value: Any = frame_variable(variable[1], variable[2])
    position = variable.end()
    while not isinstance(value, nn.Module) and (access := _ACCESS.match(source, position)):
        try:
            value = value[ast.literal_eval(access[1])] if access[1] else getattr(value, access[2])
        except (AttributeError, LookupError, TypeError):
            return None
        position = access.end()
    return value if isinstance(value, nn.Module) else None


def _stack(node: fx.Node, depth: int = 0) -> tuple[list[int], list[str]]:
    """Returns the ids and the sources of the modules around a node, outermost first."""
    stack = dict(list((node.meta.get("nn_module_stack") or {}).items())[depth:])
    keys = (key.partition("@")[0] for key in stack)
    return [int(key) if key.isdecimal() else 0 for key in keys], [s for s, _ in stack.values()]
