"""Lets every rank fail at the end of the same step, if one of them cannot meet its budget.

A rank that raised alone would leave the others waiting in a collective. Ranks plan at different steps,
so this goes through the process group's store, and issues no collective. A rank says that it will give a
verdict before it enters the step's collectives, so any rank that has got past those knows to wait.
"""

from __future__ import annotations

import itertools
import json
import time

import torch.distributed as dist

from remat._torch import default_store
from remat.errors import BudgetError

_PATIENCE_SECONDS = 600  # a verdict may need a compile
_jobs = itertools.count()


class Ranks:
    def __init__(self) -> None:
        self._job: int | None = None
        self._step = 0
        self._announced = False

    def announce(self) -> None:
        """This rank will give a verdict on the present step."""
        if (store := default_store()) is not None and not self._announced:
            store.add(self._key("pending"), 1)
            self._announced = True

    def withdraw(self) -> None:
        """The step has ended with no backward, or with an exception."""
        if (store := default_store()) is not None and self._announced:
            store.add(self._key("pending"), -1)
        self._announced = False

    def conclude(self, error: BudgetError | None) -> BudgetError | None:
        """End the step. Returns what this rank is to raise: the error of the neediest rank, if any."""
        store = default_store()
        if store is None:
            return error
        pending, errors = self._key("pending"), self._key("errors")
        if error is not None:
            store.append(
                errors, json.dumps([error.least_bytes, dist.get_rank(), str(error)]) + "\n"
            )
        self.withdraw()
        self._step += 1
        if not store.check([pending]):
            return error
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while store.add(pending, 0) > 0 and time.monotonic() < deadline:
            time.sleep(0.01)
        if not store.check([errors]):
            return error
        least, rank, text = max(map(json.loads, store.get(errors).decode().splitlines()))
        return BudgetError(f"on rank {rank}, {text}", least)

    def _key(self, name: str) -> str:
        """Backends are numbered as they first take a step, which all ranks do in the same order."""
        self._job = next(_jobs) if self._job is None else self._job
        return f"remat/{self._job}/{self._step}/{name}"
