"""The ops that move a compiled graph's tensors, and which tensors may move.

`send` and `release` run in forward, and `fetch` and `arrive` in backward. From each to the next goes a
ticket: a tensor of one byte, whose storage holds on to the transfer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat.cost.probe import Spec
from remat.device.model import DeviceModel
from remat.errors import OffloadError
from remat.graph import nodes
from remat.graph.joint import Step
from remat.offload.storage import Parcel, bytes_of, can_leave
from remat.plan.problem import Ban, Link
from remat.policy.answers import MUSTS, OFFLOADS, RECOMPUTES, CheckpointPolicy
from remat.policy.safety import is_collective

TICKET_BYTES = 2  # for each tensor, at once

PINNED = Link(bandwidth=2e10, latency=2e-5, drag=0.05)  # PCIe 4, from data sheets
DRIVE = Link(bandwidth=2e9, latency=2e-4, drag=0.1)  # NVMe, likewise
# Copying to the page cache takes a core from the step, so on the CPU nothing hides it.
_FILES_ON_CPU = Link(bandwidth=2e9, latency=2e-4, drag=1.0)


@dataclass(frozen=True)
class Allowance:
    """Where the backend may offload."""

    folder: str | None = None
    unasked: bool = False  # whether the planner may choose to, with no policy asking

    def folder_of(self, step: Step, node: fx.Node) -> str | None:
        origin = step.origins[node]
        return origin.input_folder or origin.folder or self.folder

    def link(self, step: Step, model: DeviceModel) -> Link:
        if not self.folder and not any(origin.folder for origin in step.origins.values()):
            return PINNED
        return DRIVE if model.is_gpu else _FILES_ON_CPU

    def ban(self, step: Step, op: fx.Node, results: Sequence[fx.Node]) -> Ban:
        """On offloading an op's results."""
        leaves = (can_leave(step.device, self.folder_of(step, result)) for result in results)
        if op not in step.forward or not all(leaves):
            return Ban.HARD
        plain = all(t.layout is torch.strided and not t.is_conj() for t in nodes.tensors(op))
        special = (
            nodes.has_effect(op) or is_collective(op.target) or op.meta.get("unbacked_bindings")
        )
        if special or not plain or not nodes.nbytes(op) or nodes.is_seed(op):
            return Ban.HARD
        answers = {step.origins[result].answer for result in results}
        if answers & OFFLOADS:
            return Ban.NONE
        if not self.unasked or answers & (MUSTS | RECOMPUTES):
            return Ban.HARD
        return Ban.SOFT if CheckpointPolicy.PREFER_SAVE in answers else Ban.NONE


def _ticket(contents: object = None) -> torch.Tensor:
    ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
    ticket.untyped_storage().remat_contents = contents  # type: ignore[attr-defined]
    return ticket


def _contents(ticket: torch.Tensor, *, take: bool) -> Any:
    storage: Any = ticket.untyped_storage()
    contents = getattr(storage, "remat_contents", None)
    if contents is None:
        raise OffloadError(
            "an offloaded tensor was lost, because saved_tensors_hooks copied what stood in for it. "
            "Use either those hooks or remat's offloading around a compiled graph."
        )
    if take:
        storage.remat_contents = None
    return contents


def _send(tensor: torch.Tensor, folder: str | None) -> torch.Tensor:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return _ticket(Parcel(bytes_of(tensor)[start : start + Spec.of(tensor).nbytes], folder))


def _release(ticket: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` is an argument so that nothing overwrites it before now."""
    parcel = _contents(ticket, take=True)
    parcel.release()
    return _ticket(parcel)


def _fetch(ticket: torch.Tensor) -> torch.Tensor:
    return _ticket(_contents(ticket, take=False).fetch())


def _arrive(ticket: torch.Tensor, size: Any, stride: Any, dtype: Any, device: Any) -> torch.Tensor:
    storage = _contents(ticket, take=True).wait().untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, size, stride)


def _fake_ticket(*args: Any) -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _fake_arrival(ticket: Any, size: Any, stride: Any, dtype: Any, device: Any) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _define(name: str, arguments: str, run: Any, fake: Any, layout: torch.Tag) -> Any:
    torch.library.define(f"remat::{name}", f"({arguments}) -> Tensor", tags=[layout])
    torch.library.impl(f"remat::{name}", "default", run)
    torch.library.register_fake(f"remat::{name}", fake)
    return getattr(torch.ops.remat, name).default


_EXACT, _ANY = torch.Tag.needs_exact_strides, torch.Tag.flexible_layout
_LAYOUT = "SymInt[] size, SymInt[] stride, ScalarType dtype, Device device"
SEND = _define("send", "Tensor tensor, str? folder", _send, _fake_ticket, _EXACT)
RELEASE = _define("release", "Tensor ticket, Tensor tensor", _release, _fake_ticket, _ANY)
FETCH = _define("fetch", "Tensor ticket", _fetch, _fake_ticket, _ANY)
ARRIVE = _define("arrive", f"Tensor ticket, {_LAYOUT}", _arrive, _fake_arrival, _ANY)
