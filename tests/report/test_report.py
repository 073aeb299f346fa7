import json
import re

import torch
from expecttest import assert_expected_inline

import remat
from remat import policies
from tests.support import Stack


def report_of(model, policy):
    backend = remat.remat_backend(policy, compiler="aten")
    torch.compile(model, backend=backend)(torch.randn(256, 16)).backward()
    return backend.report()


def test_the_table_groups_blocks_and_gives_reasons():
    policy = policies.recompute_modules("blocks.[013].act") | policies.save_modules(
        "*.up", must=True
    )
    assert_expected_inline(
        re.sub(r"py:\d+", "py:N", str(report_of(Stack(depth=4), policy))),
        """\
remat (aten): peak 516.1 KiB, baseline 644.1 KiB
saves 384.0 KiB, recomputes 192.0 KiB, adds 9% compute

module              op          action      count       size  reason                    source
blocks.{0-3}.up     addmm       saved           4  256.0 KiB  policy: MUST_SAVE         support.py:N
blocks.{0-1,3}.act  gelu        recomputed      3  192.0 KiB  policy: PREFER_RECOMPUTE  support.py:N
blocks.{0-3}        add.Tensor  saved           4   64.0 KiB  faster than recomputing   support.py:N
blocks.2.act        gelu        saved           1   64.0 KiB  faster than recomputing   support.py:N""",
    )


def test_the_dict_is_versioned_json_whose_bytes_add_up():
    report = report_of(Stack(depth=2), policies.save_nothing())
    stored = json.loads(json.dumps(report.to_dict()))
    assert (stored["version"], stored["peak_bytes"]) == (1, report.peak_bytes)
    assert remat.Report.from_dict(stored) == report
    assert sum(part["bytes"] for part in stored["graphs"][0]["at_peak"]) == report.peak_bytes
    assert report.planning_seconds > 0
