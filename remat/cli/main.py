"""Runs the command, and gives its output and exit status."""

import argparse
import contextlib
import gc
import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from remat.api import explain
from remat.cli.arguments import parser
from remat.cli.models import Workload, load
from remat.errors import RematError, in_one_line
from remat.report.report import Report

_PASSED = (
    *("budget", "device", "device_memory", "largest", "optimizer", "lora", "autocast", "shards"),
    *("compiler", "slicing"),
)
_IN_PYTHON = re.compile(rf"\b({'|'.join(_PASSED)}|quantize)=(?:True|\"([^\"]*)\"|([\w.]+))")


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    try:
        # The model's own prints would spoil the JSON.
        with contextlib.redirect_stdout(sys.stderr), _rarely_collecting():
            report = _explain(options)
        if options.html:
            options.html.write_text(report.to_html(), encoding="utf-8", errors="backslashreplace")
    except (RematError, ValueError, OSError) as error:
        print(f"remat: {_with_flags(str(error))}", file=sys.stderr)
        return 1
    except Exception as error:  # from the model's code, or from PyTorch as it traces that
        print(f"remat: cannot plan {options.model}: {in_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json:
        print(json.dumps(report.to_dict()))
    else:
        text = report.details() if options.details else str(report)
        print(text.replace("print(report.details())", "--details"))
    return 0


def _explain(options: argparse.Namespace) -> Report:
    started = time.monotonic()

    def progress(stage: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {stage}", file=sys.stderr, flush=True)

    workload = load(options.model, options.batch, options.seq, options.dtype, options.largest)
    report = explain(
        workload.model,
        workload.args,
        workload.kwargs,
        **{name: getattr(options, name) for name in _PASSED},
        accumulate=options.accumulate > 1,
        quantize=options.quantize or (workload.bits if options.lora else None),
        progress=progress,
    )
    return _as_loaded(report, workload)


def _as_loaded(report: Report, workload: Workload) -> Report:
    """Adds the notes on how a model was built, and the line that trains it as it was planned."""
    assert report.outlook
    line = report.outlook.line
    if workload.is_from_config:
        arguments = line.partition("remat_backend(")[2].removesuffix("))")
        line = f"remat.huggingface.compile_for_training({f'model, {arguments}'.rstrip(', ')})"
    notes = *workload.notes, *report.outlook.notes
    return replace(report, outlook=replace(report.outlook, line=line, notes=notes))


def _with_flags(message: str) -> str:
    """Rewrites the arguments that a message names, such as `largest="seq"`, as flags."""

    def flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')} {match[2] or match[3] or ''}".rstrip()

    return _IN_PYTHON.sub(flag, message).replace("the inputs.", "the inputs and the config.")


@contextlib.contextmanager
def _rarely_collecting() -> Iterator[None]:
    """Tracing makes millions of objects and little garbage, so most collections would be wasted."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
