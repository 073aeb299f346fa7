"""A replay is right, or it refuses."""

import functools
import random
import threading
import types

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import remat
from remat import CheckpointError, checkpoint, policies
from tests.eager.scenarios import D, assert_same_as_plain, finish, mlp, rows
from tests.support import needs_cuda, needs_values

with_and_without_a_policy = pytest.mark.parametrize(
    "options", [{}, {"policy": policies.save_matmuls()}, {"policy": policies.save_everything()}]
)

NOISE = {
    "torch": lambda: functools.partial(torch.rand, D),
    "python": lambda: random.random,
    "numpy": lambda: numpy.random.rand,
    "numpy normal": lambda: numpy.random.randn,  # every other draw is a spare one
    "torch generator": lambda: functools.partial(torch.rand, D, generator=torch.Generator()),
    "python generator": lambda: functools.partial(random.Random.random, random.Random(1)),
    "numpy generator": lambda: numpy.random.default_rng(1).random,
    "bound python generator": lambda: random.Random(1).random,
}


@with_and_without_a_policy
@pytest.mark.parametrize("source", NOISE)
def test_randomness(source, options):
    def scenario(ck):
        model, draw = mlp(nn.Dropout()), NOISE[source]()
        first = ck(lambda x: model(x * draw()), rows())
        return finish(model, ck(lambda x: model(x * draw()), first)), draw()

    assert_same_as_plain(scenario, **options)


def test_a_region_may_call_an_object_whose_class_names_no_module():
    class Compiled:
        __module__ = property(lambda self: "extension")  # as some builds of Cython have it

        def __call__(self, x):
            return x.sin()

    def scenario(ck):
        model, function = mlp(), Compiled()
        return finish(model, ck(lambda x: model(function(x)), rows()))

    assert_same_as_plain(scenario)


def test_a_saved_random_op_still_advances_the_generator_for_the_next():
    def scenario(ck):
        model = mlp()
        return finish(model, ck(lambda x: model(x * torch.rand(D) * torch.randn(D)), rows()))

    assert_same_as_plain(scenario, policy=[torch.ops.aten.rand.default])


@needs_cuda
@needs_values
def test_randomness_on_cuda():
    def scenario(ck):
        model = mlp(nn.Dropout()).cuda()
        return finish(model, ck(model, rows().cuda())), torch.rand(2, device="cuda")

    assert_same_as_plain(scenario)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("level", torch.ones(D))
        self.register_buffer("rebound", torch.ones(D))

    def forward(self, x):
        self.calls += 1
        y = x * (self.level + self.rebound) * self.calls
        self.level.data.add_(1)
        self.rebound = self.rebound * 2
        return y


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(D),
    "cumulative batch norm": lambda: nn.BatchNorm1d(D, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(6, track_running_stats=True),
    "power iteration": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(D, D)),
    "hooked power iteration": lambda: nn.utils.spectral_norm(nn.Linear(D, D)),
    "counters": Counting,
}


@with_and_without_a_policy
@pytest.mark.parametrize("layer", STATEFUL)
def test_state_that_forward_writes_is_written_once(layer, options):
    def scenario(ck):
        model = mlp(STATEFUL[layer]())
        return finish(model, ck(model, ck(model, rows()))), getattr(model[1], "calls", 0)

    assert_same_as_plain(scenario, **options)


def test_a_large_cache_written_in_place_is_replayed_on_every_step():
    def scenario(ck):
        model = mlp()
        model.register_buffer("keys", torch.zeros(4096, D))

        def attend(x, at):
            scores = model(x) @ model.keys.exp().t()
            model.keys[at : at + len(x)] = x.detach()
            return scores.sin()

        return finish(model, sum(ck(attend, rows(), at) for at in (0, 6, 12)))

    assert_same_as_plain(scenario)


@pytest.mark.parametrize("cache", [lambda: {"keys": []}, lambda: types.SimpleNamespace(keys=[])])
def test_a_cache_passed_as_an_argument_grows_once(cache):
    def scenario(ck):
        model, store = mlp(), cache()

        def attend(x, store):
            keys = store["keys"] if isinstance(store, dict) else store.keys
            keys.append(model(x))
            return (x @ torch.cat(keys).t()).softmax(-1).sum(-1, keepdim=True) * keys[-1]

        output = ck(attend, ck(attend, rows(), store), store)
        return finish(model, output, store["keys"] if isinstance(store, dict) else store.keys)

    assert_same_as_plain(scenario)


def test_a_transformers_kv_cache_grows_once():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=D,
        intermediate_size=D,
        num_hidden_layers=2,
        num_attention_heads=2,
    )

    def scenario(ck):
        model, cache = transformers.LlamaModel(config), transformers.DynamicCache(config=config)
        for layer in model.layers:
            layer.forward = lambda *a, f=layer.forward, **k: ck(f, *a, **k)
        outputs = [model(torch.randint(16, (1, 3)), past_key_values=cache)[0] for _ in range(2)]
        return finish(model, sum(outputs), cache.get_seq_length(), cache.layers[1].keys)

    assert_same_as_plain(scenario)


CHANGES = {
    "eval": lambda model, handle: model.eval(),
    "hook removed": lambda model, handle: handle.remove(),
    "hook added": lambda model, handle: model[0].register_forward_hook(lambda m, a, y: 3 * y),
    "weight swapped": lambda model, handle: setattr(model[0], "bias", nn.Parameter(torch.ones(D))),
    "layer swapped": lambda model, handle: model.__setitem__(2, nn.Sigmoid()),
    "attribute": lambda model, handle: setattr(model[1], "p", 0.9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_between_forward_and_backward_is_seen_through_and_kept(change):
    def scenario(ck):
        model = mlp(nn.Dropout())
        handle = model[0].register_forward_hook(lambda module, args, y: y + 1)
        output = ck(model, rows())
        CHANGES[change](model, handle)
        return finish(model, output), model(rows())

    assert_same_as_plain(scenario)


def test_weights_frozen_between_forward_and_backward():
    def scenario(ck):
        model, x = mlp(), rows()
        output = ck(model, x)
        model[2].requires_grad_(False)
        return torch.autograd.grad(output.sum(), x), model[2].weight.requires_grad

    assert_same_as_plain(scenario)


def test_new_data_under_the_last_weight_is_refused():
    layer = nn.Linear(D, D)
    output = checkpoint(layer, rows())
    layer.weight.data = torch.randn(D, D)
    with pytest.raises(CheckpointError, match="other values"):
        output.sum().backward()


def test_a_counter_in_a_closures_list_is_written_once():
    def scenario(ck):
        model, counters = mlp(), [torch.zeros(())]
        return finish(model, ck(lambda x: (counters[0].add_(1), model(x))[1], rows()), counters)

    assert_same_as_plain(scenario)


def test_a_counter_that_cannot_be_swapped_is_refused():
    counter = torch.zeros(())
    output = checkpoint(functools.partial(lambda c, x: (c.add_(1), x.sin())[1], counter), rows())
    with pytest.raises(CheckpointError, match="by the region itself"):
        output.sum().backward()
    assert counter == 1


def test_weights_lent_by_functional_call():
    def scenario(ck):
        class Inner(nn.Linear):
            def forward(self, x):
                return ck(super().forward, x).sin()

        model, weight = Inner(D, D), rows(D)
        return finish(
            model, torch.func.functional_call(model, {"weight": weight}, rows())
        ), weight.grad

    assert_same_as_plain(scenario)


def test_a_closure_over_a_loops_module():
    def scenario(ck):
        model, x = nn.ModuleList([mlp(), mlp()]), rows()
        for layer in model:
            x = ck(lambda h: layer(h), x)  # noqa: B023
        return finish(model, x)

    assert_same_as_plain(scenario)


def test_a_closure_over_a_number_that_changed_is_refused_by_name():
    scale = 2.0
    output = checkpoint(lambda x: (x * scale).sin(), rows(512, 64))
    scale = 3.0
    message = r"region at .*test_replay.py:\d+.* other values .*'scale' changed"
    with pytest.raises(CheckpointError, match=message):
        output.sum().backward()


def test_an_optimizer_step_before_backward_is_refused():
    model = mlp()
    output = checkpoint(model, rows())
    model(rows()).sum().backward()
    torch.optim.SGD([model[0].bias], lr=1e-6).step()
    with pytest.raises(
        CheckpointError, match="'bias' has been modified by an inplace operation since"
    ):
        output.sum().backward()


def test_a_step_on_weights_that_the_region_does_not_use_is_fine():
    def scenario(ck):
        model = nn.ModuleList([mlp(), mlp()])
        output = ck(lambda x: model[0](x), rows())
        with torch.no_grad():
            model[1][0].weight.add_(1)
        return finish(model, output)

    assert_same_as_plain(scenario)


def test_a_weight_that_forward_writes_is_refused_before_it_is_written_twice():
    weight = nn.Parameter(torch.ones(D))

    def decay(x):
        with torch.no_grad():
            weight.mul_(0.5)
        return (x * weight).sin()

    with pytest.raises(
        CheckpointError, match=r"'weight' has been modified .* by the region itself"
    ):
        checkpoint(decay, rows()).sum().backward()
    assert weight[0] == 0.5


@pytest.mark.parametrize("count", [6, 4096])
def test_an_in_place_op_on_an_input(count):
    def scenario(ck):
        model = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), mlp())
        inputs = [rows(count) * 2 for _ in range(3)]
        return finish(model, sum(ck(model, x) for x in inputs), inputs)

    assert_same_as_plain(scenario)


def test_an_input_overwritten_after_forward_is_refused():
    x = rows() * 2
    output = checkpoint(lambda x: (x + 1).sin(), x)
    x.add_(1)
    with pytest.raises(CheckpointError, match="an input has been modified"):
        output.sum().backward()


def test_overwriting_a_saved_tensor_fails_as_it_does_without_checkpointing():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        checkpoint(lambda x: x.exp().add_(1).sin(), rows()).sum().backward()


def test_a_saved_result_that_the_region_overwrites():
    def scenario(ck):
        model = nn.Linear(D, D)
        return finish(model, ck(lambda x: model(x).mul_(2).add_(x).sin(), rows()))

    assert_same_as_plain(scenario, policy=policies.save_matmuls())


def test_a_tensor_that_is_filled_after_it_is_saved():
    def scenario(ck):
        model = nn.Sequential(nn.Linear(D, D), nn.RReLU())
        return finish(model, ck(model, rows(64)))

    assert_same_as_plain(scenario)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is F.linear else result


class DefaultDtype:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *error):
        torch.set_default_dtype(torch.float32)


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "function mode": Doubling,
    "default dtype": DefaultDtype,
    "default device": lambda: torch.device("cpu"),
    "attention backend": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
}


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_context_around_only_one_of_the_passes(context, around):
    def scenario(ck):
        model, x = mlp(), rows()

        def region(x):
            h = model(model(x)).view(1, 2, 3, D)
            return (F.scaled_dot_product_attention(h, h, h) * torch.ones(D)).sin()

        if around == "forward":
            with CONTEXTS[context]():
                output = ck(region, x)
            return finish(model, output)
        output = ck(region, x)
        with CONTEXTS[context]():
            return finish(model, output)

    assert_same_as_plain(scenario)


@pytest.mark.parametrize("failing_run", [1, 2])
def test_an_exception_leaves_nothing_behind(failing_run):
    model, runs = mlp(nn.BatchNorm1d(D), nn.Dropout()), []
    buffers = list(model.buffers())

    def region(x):
        runs.append(model(x))
        if len(runs) == failing_run:
            raise KeyError("broken")
        return runs[-1].sin()

    with pytest.raises(KeyError, match="broken"):
        with torch.autocast("cpu"):
            output = checkpoint(region, rows(), policy=policies.save_matmuls())
        model.eval()
        output.sum().backward()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert torch._C._len_torch_dispatch_stack() == 0
    assert (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()) == (False, True)
    assert (remat.is_recomputing(), model.training) == (False, failing_run == 1)
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert model[1].num_batches_tracked == 1


def test_hooks_run_again_and_can_tell():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda *args: seen.append(remat.is_recomputing()))
    checkpoint(model, rows()).sum().backward()
    assert seen == [False, True]


def test_a_replay_in_one_thread_is_invisible_to_another():
    seen = []

    def region(x):
        if remat.is_recomputing():
            other = threading.Thread(target=lambda: seen.append(remat.is_recomputing()))
            other.start()
            other.join()
        return x.sin()

    checkpoint(region, rows()).sum().backward()
    assert seen == [False]


def test_fsdp_casts_inputs_and_outputs_in_the_replay_too():
    def scenario(ck):
        model, x = nn.Sequential(mlp()), rows()
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        precision = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
        fully_shard(model[0], mesh=mesh, mp_policy=precision)
        model.forward = lambda x: ck(lambda x: model[0](x).sin(), x)
        fully_shard(model, mesh=mesh)(x).sum().backward()
        return x.grad, [weight.grad.to_local() for weight in model.parameters()]

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_same_as_plain(scenario)
    finally:
        dist.destroy_process_group()
