"""A record on disk is served only for what it was made for, and only as it was written."""

import json

import pytest
import torch

from remat.compile.cache import Cache
from remat.plan.objective import Usage


def key_of(*inputs, dynamic=(), constant=1.0):
    keys = []

    def backend(gm, given):
        with gm.graph.inserting_before(gm.graph.output_node()):
            gm.register_buffer("constant", torch.tensor(constant))
            gm.graph.get_attr("constant")
        keys.append(Cache.of(gm, given).key)
        return gm

    torch.compiler.reset()
    for dim in dynamic:
        torch._dynamo.mark_dynamic(inputs[0], dim)
    torch.compile(lambda x, y: x.sum() + y.sum(), backend=backend)(*inputs)
    return keys[0]


def test_a_key_holds_what_the_code_of_a_graph_does_not_show():
    def square():
        return torch.ones(4, 4)

    def halves(of=None):
        return (torch.ones(8, 4) if of is None else of).chunk(2)

    keys = [
        key_of(square(), square()),
        key_of(square(), square(), dynamic=[0]),
        key_of(square(), square(), constant=2.0),
        key_of(halves()[0], halves()[0]),
        key_of(halves()[0], halves()[1]),
        key_of(*halves()),
    ]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        keys.append(key_of(square(), square()))
    assert len(set(keys)) == len(keys)
    assert key_of(square(), square(), dynamic=[0]) == keys[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields: fields["record"].update(saved=1),
        lambda fields: fields["record"].popitem(),
        lambda fields: fields.update(record=None),
    ],
)
def test_a_record_that_is_still_valid_json_is_made_again_if_it_was_altered(
    damage, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    cache, usage = Cache("key"), Usage(300, 200, 400, 0.5, 16)
    cache.save(usage)
    assert cache.load(Usage | None) == [usage]
    (file,) = tmp_path.rglob("*.json")
    fields = json.loads(file.read_text())
    damage(fields)
    file.write_text(json.dumps(fields))
    assert cache.remembered(Usage | None, lambda: usage) == usage
