"""Runs a benchmark on the GPU if there is one, and otherwise on the CPU. Run nothing beside it."""

import argparse
import json
import sys
from pathlib import Path

import torch

from bench import (
    budgets,
    checks,
    eager,
    first_step,
    frontier,
    gpu,
    longest,
    offload,
    per_block,
    planner,
)
from bench.architectures import ARCHITECTURES
from bench.harness import DEVICE
from bench.workloads import WORKLOADS

PER_MODEL = {
    "frontier": (frontier.run, ["neox", "qwen", "dinov2", "siglip"]),
    "eager": (eager.run, ["neox", "resnet"]),
    "auto": (eager.budgets, ["neox", "resnet"]),
    "per-block": (per_block.run, ["neox"]),
    "checks": (checks.run, ["neox", "resnet"]),
    "offload": (offload.run, ["wide", "neox"]),
    "first-step": (first_step.run, ["neox"]),
    "second-plan": (first_step.second_plan, ["neox", "dinov2"]),
    "budgets": (budgets.run, list(ARCHITECTURES)),
    "loops": (budgets.loops, ["llama", "vit"]),
    "explain": (budgets.explain, list(ARCHITECTURES)),
}
STANDALONE = {
    "optimality": planner.optimality,
    "scaling": planner.scaling,
    "depth": first_step.depth,
    "shapes": first_step.changing_shapes,
    "llama-8b": budgets.llama_8b,
    "longest": longest.run,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "benchmark", nargs="?", default="frontier", choices=[*PER_MODEL, *STANDALONE, "gpu"]
    )
    parser.add_argument("--models", nargs="+", choices=WORKLOADS | ARCHITECTURES, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each contender")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="for JSON and the plot"
    )
    parser.add_argument("--minutes", type=float, default=8, help="that `gpu` may take in all")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    def write(results):
        machine = {
            "torch": torch.__version__,
            "device": DEVICE.type,
            "threads": torch.get_num_threads(),
        }
        text = json.dumps({"version": 1, **machine, "results": results}, indent=1)
        (args.out / f"{args.benchmark}.json").write_text(text + "\n")

    if args.benchmark == "gpu":
        sys.exit(gpu.run(args.out, args.rounds, args.minutes))
    if args.benchmark in STANDALONE:
        write(STANDALONE[args.benchmark]())
        return
    run, models = PER_MODEL[args.benchmark]
    results = {}
    for name in args.models or models:
        results[name] = run(name, args.rounds)
        write(results)
    if args.benchmark == "frontier":
        frontier.plot(results, args.out / "frontier.png")


if __name__ == "__main__":
    main()
