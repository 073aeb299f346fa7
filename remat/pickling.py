"""The stable names under which remat's objects are pickled with a model.

A pickle names this module, and no other of remat's but its public functions. So code can move freely.
Format 1 named private classes where they then were, and those places are kept here as aliases.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, TypeVar

from remat.errors import RematError

F = TypeVar("F", bound=Callable[..., Any])

FORMAT_VERSION = 2

_PLACES = {
    "backend": "remat.pickling:_backend",
    "registered_backend": "remat.registered:RegisteredBackend",
    "compiled_forward": "remat.huggingface.forward:Forward",
    "watcher": "remat._torch.calls:Watcher",
    **{
        name: f"remat.huggingface.attachment:{name}"
        for name in ("replicate", "train", "before_call")
    },
    "eager_controller": "remat.pickling:_eager_controller",
    "eager_forward": "remat.auto.blocks:unpickled_forward",
    "checkpointed_forward": "remat.strategies.config:_forward",
    **{name: f"remat:{name}" for name in ("CheckpointConfig", "CheckpointStrategy")},
    **{
        name: f"remat.policy.rules:{name}"
        for name in ("Always", "ByOp", "ByPattern", "FirstOpinion")
    },
    "OpName": "remat.policy.answers:OpName",
    "SaveListed": "remat.policy.answers:_SaveListed",
}

# The modules of format 1: the one that now has their names, and the names that it does not have.
_FORMAT_1 = {
    "backend.backend": ("backend", {"Backend": "remat.pickling:_backend_of_format_1"}),
    "backend.registered": ("registered", {"_Registered": _PLACES["registered_backend"]}),
    "backend.request": ("backend", {"Options": "types:SimpleNamespace"}),
    "graph.offload": ("backend", {"Allowance": "types:SimpleNamespace"}),
    "plan.budget": ("budget", {}),
    **{f"eager.{name}": (f"strategies.{name}", {}) for name in ("auto", "config", "strategy")},
    "eager.sequential": ("strategies.sequential", {}),
    "policy.modules": ("policy.fqn", {}),
}


def reduced(name: str, *arguments: Any) -> tuple[Any, ...]:
    """Returns what `__reduce__` should, for an object that a stable name can make again."""
    return load, (FORMAT_VERSION, name, *arguments)


def load(version: int, name: str, *arguments: Any) -> Any:
    if version > FORMAT_VERSION or name not in _PLACES:
        raise RematError("a later release of remat made this pickle. Upgrade remat to load it.")
    return pkgutil.resolve_name(_PLACES[name])(*arguments)


def plain_budget(budget: Any) -> Any:
    """Returns a budget as it is pickled: the name of its kind, and its numbers."""
    return budget and (type(budget).__name__, *vars(budget).values())


def _budget(plain: Any) -> Any:
    return plain and pkgutil.resolve_name(f"remat.budget:{plain[0]}")(*plain[1:])


def pickled_as(name: str) -> Callable[[F], F]:
    """Gives a private function a stable name."""

    def rename(function: F) -> F:
        function.__module__, function.__qualname__ = __name__, name
        return function

    return rename


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    return pkgutil.resolve_name(_PLACES[name])


def _backend(policy: Any, budget: Any, model: Any, options: dict[str, Any]) -> Any:
    find = pkgutil.resolve_name
    offload = find("remat.passes.offload:OffloadConfig")(**options["offload"])
    chosen = find("remat.compile.options:Options")(**{**options, "offload": offload})
    return find("remat.backend:Backend")(policy, _budget(budget), model, chosen)


def _eager_controller(budget: Any, policy: Any, folder: str | None) -> Any:
    return pkgutil.resolve_name("remat.auto.controller:Controller")(_budget(budget), policy, folder)


def _backend_of_format_1(policy: Any, budget: Any, compiler: str, model: Any, old: Any) -> Any:
    options = {"compiler": compiler, "slicing": old.slicing, "measure_costs": old.measure_costs}
    return _backend(
        policy, plain_budget(budget), model, {**options, "offload": vars(old.allowance)}
    )


def _moved(module: str, others: dict[str, str], name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return pkgutil.resolve_name(others.get(name, f"remat.{module}:{name}"))


for _old, _new in _FORMAT_1.items():
    sys.modules[f"remat.{_old}"] = _alias = module_from_spec(ModuleSpec(f"remat.{_old}", None))
    vars(_alias)["__getattr__"] = functools.partial(_moved, *_new)
