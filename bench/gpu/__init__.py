"""All that is worth knowing from a few minutes on one GPU. It installs and downloads nothing.

The contenders compile in processes of their own while the tests run. Nothing else runs beside a timing.
"""

import importlib.util
import json
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from bench.gpu import kernels
from bench.gpu.contenders import MODELS, Field
from tests.cuda import dry

# The shares of the time by which the tests, and then the compiles, have to have ended.
TESTS_END, COMPILES_END = 0.55, 0.8


def run(out, rounds, minutes):
    """Writes `gpu.json` after each part, and returns an exit status."""
    if not torch.cuda.is_available():
        return "bench gpu needs a GPU. To rehearse it, run: python -m tests.cuda.dry -m bench gpu"
    started, results = time.monotonic(), {}
    machine = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(),
        "dry": dry.is_active(),
    }

    def part(name, measure):
        try:
            results[name] = measure()
        except Exception:  # the other parts are still worth having
            results[name] = {"error": f"failed: {traceback.format_exc()}"}
        seconds = round(time.monotonic() - started)
        print(f"[{seconds:3} s] {name}: {json.dumps(results[name], indent=1)}", flush=True)
        saved = {"version": 1, **machine, "seconds": seconds, "results": results}
        (out / "gpu.json").write_text(json.dumps(saved, indent=1) + "\n")

    with Field(deadline=started + 60 * minutes * COMPILES_END) as field:
        part("tests", lambda: _tests(started + 60 * minutes * TESTS_END))
        for model in MODELS:
            part(model, lambda model=model: field.compare(model, rounds))
    part("cost model", kernels.cost_errors)
    part("offload", kernels.offload_bandwidths)
    return int("failed: " in json.dumps(results))


def _tests(deadline):
    """Runs the checks of values, and beside them the other CUDA tests, if pytest is there."""
    commands = {"values": ["tests.cuda.values"]}
    if importlib.util.find_spec("pytest") and not dry.is_active():
        commands["pytest"] = ["pytest", "-q", "--tb=short", "-k", "not test_values", "tests/cuda"]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    running = {
        n: subprocess.Popen([sys.executable, "-m", *c], **options) for n, c in commands.items()
    }
    found = {}
    for name, process in running.items():
        try:
            output = process.communicate(timeout=max(deadline - time.monotonic(), 1))[0]
            found[name] = (
                f"failed: exit status {process.returncode}" if process.returncode else "ended"
            )
        except subprocess.TimeoutExpired:
            process.kill()
            output, found[name] = process.communicate()[0], "cut short"
        if name == "pytest":
            found["pytest's output"] = output.splitlines()[-200:]
        else:
            for line in output.splitlines():
                found |= json.loads(line) if line.startswith("{") else {}
    return found
