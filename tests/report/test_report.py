import json
import re
from collections import OrderedDict

import torch
from expecttest import assert_expected_inline
from torch import nn

import remat
from remat import policies
from tests.support import Block, Stack


def report_of(model, policy):
    backend = remat.remat_backend(policy, compiler="aten")
    torch.compile(model, backend=backend)(torch.randn(256, 16)).backward()
    return backend.report()


def test_the_table_groups_blocks_and_gives_reasons():
    policy = policies.recompute_modules("blocks.[013].act") | policies.save_modules(
        "*.up", must=True
    )
    report = report_of(Stack(depth=4), policy)
    assert_expected_inline(
        re.sub(r"py:\d+", "py:N", str(report)),
        """\
remat (aten): peak 516.1 KiB, baseline 644.1 KiB
saves 384.0 KiB, recomputes 192.0 KiB, adds 9% compute

  module              op          count       size  source
saved (policy: MUST_SAVE)
  blocks.{0-3}.up     addmm           4  256.0 KiB  support.py:N
recomputed (policy: PREFER_RECOMPUTE)
  blocks.{0-1,3}.act  gelu            3  192.0 KiB  support.py:N
saved (faster than recomputing)
  blocks.{0-3}        add.Tensor      4   64.0 KiB  support.py:N
  blocks.2.act        gelu            1   64.0 KiB  support.py:N""",
    )
    assert_expected_inline(
        re.sub(r"py:\d+", "py:N", report.details()),
        """\
remat (aten): peak 516.1 KiB, baseline 644.1 KiB
saves 384.0 KiB, recomputes 192.0 KiB, adds 9% compute

module              op          action      count       size  reason                    source
blocks.{0-3}.up     addmm       saved           4  256.0 KiB  policy: MUST_SAVE         support.py:N
blocks.{0-1,3}.act  gelu        recomputed      3  192.0 KiB  policy: PREFER_RECOMPUTE  support.py:N
blocks.{0-3}        add.Tensor  saved           4   64.0 KiB  faster than recomputing   support.py:N
blocks.2.act        gelu        saved           1   64.0 KiB  faster than recomputing   support.py:N""",
    )


def test_the_answer_comes_first_and_all_of_it_fits_a_terminal():
    name = "a_module_with_a_name_that_is_far_too_long_" * 3
    parts = {f"{name}_{i}": Block(16) for i in range(8)} | {"narrow": nn.Linear(16, 1)}
    model = nn.Sequential(OrderedDict(parts | {"tiny": nn.Sigmoid(), "last": nn.Linear(1, 1)}))
    report = remat.explain(model, torch.randn(512, 16), budget="1536KiB", compiler="aten")
    lines = str(report).splitlines()
    assert re.match(
        r"Fits: a peak of 1\.\d MiB under a budget of 1.5 MiB, for about \d+% more", lines[0]
    )
    assert 'remat_backend(budget="1536KiB", compiler="aten")' in lines[3]
    assert max(map(len, lines)) <= 100
    assert "smaller rows" in lines[-1]
    assert ("tiny" in str(report), "tiny" in report.details()) == (False, True)


def test_the_parts_of_a_peak_of_many_small_tensors_have_names():
    parts = OrderedDict((name, Block(16)) for name in "abcdefghij")
    report = remat.explain(nn.Sequential(parts), torch.randn(512, 16), compiler="aten")
    held = {part.what: part.bytes for part in report.graphs[0].at_peak}
    assert sum(held.values()) == report.peak_bytes
    assert held.get("other tensors", 0) <= report.peak_bytes / 10


def test_the_dict_is_versioned_json_whose_bytes_add_up():
    report = report_of(Stack(depth=2), policies.save_nothing())
    stored = json.loads(json.dumps(report.to_dict()))
    assert (stored["version"], stored["peak_bytes"]) == (1, report.peak_bytes)
    assert remat.Report.from_dict(stored) == report
    assert sum(part["bytes"] for part in stored["graphs"][0]["at_peak"]) == report.peak_bytes
    assert report.planning_seconds > 0
