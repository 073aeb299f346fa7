"""Lets every rank fail at the end of the same step, if one of them cannot meet its budget.

A rank that raised alone would leave the others waiting in a collective. Ranks plan at different steps,
so this goes through the process group's store, and issues no collective. Here a step is one backward. A
rank says that it will give a verdict as its backward begins, before the last of the collectives, so any
rank that has got past those knows to wait. No rank waits for one whose backward has not begun, since in
a pipeline that one is itself waiting.

Under NCCL it is a rank's device that gets past a collective, while its host runs ahead. Waiting for the
device in every step would slow them all. So a rank that gives a verdict waits, and if all ranks do,
they hear the verdicts at once. Otherwise all hear them at the end of the next step, when that wait
costs nothing.
"""

import itertools
import json
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from remat._torch import default_store
from remat.errors import BudgetError, BudgetWarning

_PATIENCE_SECONDS = 600  # a verdict may need a compile
_FIELDS = "pending", "given", "errors", "heard"
_jobs = itertools.count()


class RankConsensus:
    """One rank's part in agreeing on each step's verdict."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._job: int | None = None
        self._step = 0
        self._announced = False
        self._unheard: tuple[int, Callable[[], None]] | None = None  # a step, and a wait for it

    def announce(self) -> None:
        """Tells the other ranks that this one will give a verdict on the present step."""
        if (store := default_store()) is not None and not self._announced:
            store.add(self._key(self._step, "pending"), 1)
            self._announced = True

    def withdraw(self) -> None:
        """Takes back the announcement, as when a step ends with no backward or with an exception."""
        if (store := default_store()) is not None and self._announced:
            store.add(self._key(self._step, "pending"), -1)
        self._announced = False

    def conclude(self, error: BudgetError | None) -> BudgetError | None:
        """Ends the step. Returns what this rank is to raise: the error of the neediest rank, if any."""
        store = default_store()
        if store is None:
            return error
        step, has_verdict = self._step, self._announced
        if error is not None:
            entry = json.dumps([error.least_bytes, dist.get_rank(), str(error)])
            store.append(self._key(step, "errors"), entry + "\n")
        if has_verdict:
            store.add(self._key(step, "given"), 1)
        self.withdraw()
        self._step += 1
        if (wait := _wait_for_collectives(self._device)) is None:
            return self._hear(store, step) or error

        due, self._unheard = [self._unheard] if self._unheard else [], (step, wait)
        if has_verdict and self._is_given_by_all(store, step, wait):
            due, self._unheard = [*due, (step, wait)], None
        elif error is not None:
            message = f"remat: {error}\nAll ranks will raise this after the next step."
            warnings.warn(message, BudgetWarning, stacklevel=1)
        verdicts = []
        for earlier, wait in due:
            wait()
            verdicts.append(self._hear(store, earlier))
        if verdict := next(filter(None, verdicts), None):
            self._unheard = None
        return verdict

    def _is_given_by_all(self, store: Any, step: int, wait: Callable[[], None]) -> bool:
        wait()
        self._await_verdicts(store, step)
        return store.add(self._key(step, "given"), 0) == dist.get_world_size()

    def _await_verdicts(self, store: Any, step: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while store.add(self._key(step, "pending"), 0) > 0 and time.monotonic() < deadline:
            time.sleep(0.01)

    def _hear(self, store: Any, step: int) -> BudgetError | None:
        """Returns the worst verdict on a step. The last rank to hear it deletes the step's keys."""
        if not store.check([self._key(step, "pending")]):
            return None
        self._await_verdicts(store, step)
        errors = self._key(step, "errors")
        entries = store.get(errors).decode().splitlines() if store.check([errors]) else []
        if store.add(self._key(step, "heard"), 1) == dist.get_world_size():
            for field in _FIELDS:
                store.delete_key(self._key(step, field))
        if not entries:
            return None
        least, rank, text = max(map(json.loads, entries))
        return BudgetError(f"on rank {rank}, {text}", least)

    def _key(self, step: int, field: str) -> str:
        """Backends are numbered as they first take a step, which all ranks do in the same order."""
        self._job = next(_jobs) if self._job is None else self._job
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a store can outlive a restart
        return f"remat/{attempt}/{self._job}/{step}/{field}"


def _wait_for_collectives(device: torch.device) -> Callable[[], None] | None:
    """Returns a wait for the collectives so far, or None if the host has waited for them already."""
    if device.type == "cpu" or "ccl" not in dist.get_backend_config():
        return None
    return torch.accelerator.current_stream(device).record_event().synchronize
