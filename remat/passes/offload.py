"""The ops that move a compiled graph's tensors, and which tensors may move.

`offload_start` and `offload_wait` run in forward, and `reload_start` and `reload_wait` in backward. From
each to the next goes a handle: a tensor of one byte, whose storage holds on to the transfer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat.cost.probe import TensorMeta
from remat.device.model import DeviceModel
from remat.errors import OffloadError
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.offload.storage import OffloadedStorage, bytes_of, can_leave
from remat.passes.library import define
from remat.plan.problem import Ban, Link
from remat.policy.answers import MUSTS, OFFLOADS, RECOMPUTES, CheckpointPolicy
from remat.policy.safety import is_collective

HANDLE_BYTES = 2  # for each tensor, at once

PINNED = Link(bandwidth=2e10, latency=2e-5, drag=0.05)  # PCIe 4, from data sheets
DRIVE = Link(bandwidth=2e9, latency=2e-4, drag=0.1)  # NVMe, likewise
# Copying to the page cache takes a core from the step, so on the CPU nothing hides it.
_FILES_ON_CPU = Link(bandwidth=2e9, latency=2e-4, drag=1.0)


def link_to_files(model: DeviceModel) -> Link:
    return DRIVE if model.is_gpu else _FILES_ON_CPU


@dataclass(frozen=True)
class OffloadConfig:
    """Where the backend may offload."""

    folder: str | None = None
    unasked: bool = False  # whether the planner may choose to, with no policy asking

    def folder_of(self, joint: JointGraph, node: fx.Node) -> str | None:
        annotation = joint.annotations[node]
        return annotation.input_folder or annotation.folder or self.folder

    def link(self, joint: JointGraph, model: DeviceModel) -> Link:
        if not self.folder and not any(
            annotation.folder for annotation in joint.annotations.values()
        ):
            return PINNED
        return link_to_files(model)

    def ban(self, joint: JointGraph, op: fx.Node, results: Sequence[fx.Node]) -> Ban:
        """Returns how firmly offloading an op's results is ruled out."""
        leaves = (can_leave(joint.device, self.folder_of(joint, result)) for result in results)
        if op not in joint.forward or not all(leaves):
            return Ban.HARD
        plain = all(t.layout is torch.strided and not t.is_conj() for t in nodes.tensors(op))
        special = (
            nodes.has_effect(op) or is_collective(op.target) or op.meta.get("unbacked_bindings")
        )
        if (
            special
            or nodes.ONCE_KEY in op.meta
            or not plain
            or not nodes.nbytes(op)
            or nodes.is_seed(op)
        ):
            return Ban.HARD
        answers = {joint.annotations[result].answer for result in results}
        if answers & OFFLOADS:
            return Ban.NONE
        if not self.unasked or answers & (MUSTS | RECOMPUTES):
            return Ban.HARD
        return Ban.SOFT if CheckpointPolicy.PREFER_SAVE in answers else Ban.NONE


def _handle(contents: object = None) -> torch.Tensor:
    handle = torch.zeros(1, dtype=torch.uint8, device="cpu")
    handle.untyped_storage().remat_contents = contents  # type: ignore[attr-defined]
    return handle


def _contents(handle: torch.Tensor, *, take: bool) -> Any:
    storage: Any = handle.untyped_storage()
    contents = getattr(storage, "remat_contents", None)
    if contents is None:
        raise OffloadError(
            "an offloaded tensor was lost, because saved_tensors_hooks copied what stood in for it. "
            "Use either those hooks or remat's offloading around a compiled graph."
        )
    if take:
        storage.remat_contents = None
    return contents


def _offload_start(tensor: torch.Tensor, folder: str | None) -> torch.Tensor:
    start = int(tensor.storage_offset()) * tensor.element_size()
    data = bytes_of(tensor)[start : start + TensorMeta.of(tensor).nbytes]
    return _handle(OffloadedStorage(data, folder))


def _offload_wait(handle: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Waits until a tensor has left. It is an argument so that nothing overwrites it before now."""
    offloaded = _contents(handle, take=True)
    offloaded.release()
    return _handle(offloaded)


def _reload_start(handle: torch.Tensor) -> torch.Tensor:
    return _handle(_contents(handle, take=False).fetch())


def _reload_wait(
    handle: torch.Tensor, size: Any, stride: Any, dtype: Any, device: Any
) -> torch.Tensor:
    storage = _contents(handle, take=True).wait().untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, size, stride)


def _fake_handle(*args: Any) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _fake_arrival(handle: Any, size: Any, stride: Any, dtype: Any, device: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _define(run: Any, arguments: str, fake: Any, layout: torch.Tag) -> Any:
    return define(run, f"({arguments}) -> Tensor", fake, layout=layout)


_EXACT, _ANY = torch.Tag.needs_exact_strides, torch.Tag.flexible_layout
_LAYOUT = "SymInt[] size, SymInt[] stride, ScalarType dtype, Device device"
OFFLOAD_START = _define(_offload_start, "Tensor tensor, str? folder", _fake_handle, _EXACT)
OFFLOAD_WAIT = _define(_offload_wait, "Tensor handle, Tensor tensor", _fake_handle, _ANY)
RELOAD_START = _define(_reload_start, "Tensor handle", _fake_handle, _ANY)
RELOAD_WAIT = _define(_reload_wait, f"Tensor handle, {_LAYOUT}", _fake_arrival, _ANY)
