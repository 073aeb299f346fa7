"""What a replay rewinds, what it leaves alone, and how little that takes."""

import collections
import contextlib
import functools
import random
import threading
import types

import numpy
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.utils.checkpoint as stock
import transformers
from torch import nn
from torch.jit._script import script  # which torch.jit exports only before 2.16

import remat
from remat import CheckpointError, checkpoint
from tests.eager.scenarios import D, assert_same_as_plain, direct, finish, mlp, rows
from tests.support import peak_bytes

LARGE = 4096  # rows, which take more than 64 KiB
pytorchs = functools.partial(stock.checkpoint, use_reentrant=False)


def test_a_lazy_module():
    def scenario(ck):
        model = nn.Sequential(nn.LazyLinear(D), nn.LazyBatchNorm1d(), nn.Tanh())
        return [finish(model, ck(model, rows())) for _ in range(2)]

    assert_same_as_plain(scenario)


def test_a_scripted_module():
    def scenario(ck):
        model = nn.Sequential(script(nn.Linear(D, D)), nn.Tanh())
        return finish(model, ck(model, rows()))

    assert_same_as_plain(scenario)


def test_a_whole_transformers_model():
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=D,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=D,
    )

    def scenario(ck):
        model = transformers.BertModel(config).train()
        return finish(model, ck(lambda ids: model(ids).pooler_output, torch.randint(16, (2, 4))))

    assert_same_as_plain(scenario)


def test_dual_tensors():
    def scenario(ck):
        model = mlp()
        with forward_ad.dual_level():
            output = ck(model, forward_ad.make_dual(rows(), torch.randn(6, D)))
            return finish(model, sum(forward_ad.unpack_dual(output)))

    assert_same_as_plain(scenario)


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, list, collections.deque])
def test_no_method_of_a_users_container_is_run(base):
    def refuse(*args):
        raise AssertionError("a method of the user's ran")

    names = (
        "__iter__ __len__ __getitem__ __setitem__ __delitem__ __contains__ get items values keys"
    )
    guarded = type("Guarded", (base,), dict.fromkeys([*names.split(), "clear", "extend"], refuse))

    def scenario(ck):
        model = mlp()
        model.cache = guarded()

        def region(x):
            count = base.__len__(cache := model.cache)
            base.__setitem__(cache, count, x) if issubclass(base, dict) else base.append(cache, x)
            return model(x * (count + 1))

        return finish(model, ck(region, ck(region, rows())), base.__len__(model.cache))

    assert_same_as_plain(scenario)


class Routed(nn.Linear):
    """Chooses at random in forward, and leaves its choice for its replay."""

    def __init__(self, store):
        super().__init__(D, D)
        self.store, self.choice, self.queue, self.calls = store, None, collections.deque(), 0
        self.slot = nn.Buffer(torch.zeros(D, dtype=torch.long))

    def forward(self, x):
        self.calls += 1
        if not remat.is_recomputing():
            choice = self.choice = torch.randperm(D)
            self.queue.extend([choice] * (self.store == "queue"))
            self.slot.copy_(choice)
        else:
            choice = self.queue.popleft() if self.queue else getattr(self, self.store)
        return super().forward(x)[:, choice].sin()


@pytest.mark.parametrize("store", ["choice", "queue", "slot"])
def test_what_forward_leaves_for_its_replay_is_not_undone(store):
    def scenario(ck):
        model = nn.Sequential(Routed(store), nn.BatchNorm1d(D))
        steps = [finish(model, ck(model, rows())) for _ in range(3)]
        assert ck is direct or not model[0].queue
        return steps, model[0].calls

    assert_same_as_plain(scenario)


TOTALS = {}


def add_to_total(value):
    TOTALS.setdefault("sum", torch.zeros(()))
    TOTALS["sum"] += value


class Tracker:
    def log(self, value):
        add_to_total(value)


class Logged(nn.Linear):
    seen = None

    def note(self, y):
        type(self).seen.add_(1)
        self.tracker.log(y.detach().sum())

    def forward(self, x):
        self.note(y := super().forward(x))
        return y.sin()


def test_state_behind_helpers_and_class_attributes_is_written_once():
    def scenario(ck):
        TOTALS.clear()
        model, Logged.seen = Logged(D, D), torch.zeros(())
        model.tracker = Tracker()
        return finish(model, ck(model, ck(model, rows()))), TOTALS["sum"], Logged.seen

    assert_same_as_plain(scenario)


WRITES = {
    "slice": lambda cache, at, new: cache[at : at + 6].copy_(new),
    "data": lambda cache, at, new: cache.data[at : at + 6].add_(new),
    "index_copy": lambda cache, at, new: cache.index_copy_(0, torch.arange(at, at + 6), new),
    "index_put": lambda cache, at, new: cache.index_put_((torch.arange(at, at + 6),), new, True),
    "scatter": lambda cache, at, new: cache.scatter_(
        0, torch.arange(at, at + 6).expand(D, 6).T, new
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("given_as", ["input", "closure"])
def test_a_large_cache_is_rewound_without_a_copy(write, given_as):
    def scenario(ck, cache=None):
        model, x = mlp(), rows()
        cache = torch.ones(LARGE, D) if cache is None else cache

        def attend(x, at, keys):
            y = model(x) @ (2 * keys[:24]).t() @ (3 * keys[:24])
            WRITES[write](keys, at, y.detach().sin())
            return y.cos()

        for at in (0, 3, 12):
            if given_as == "input":
                x = ck(attend, x, at, cache)
            else:
                x = ck(lambda x, at: attend(x, at, cache), x, at)
        return finish(model, x, cache)

    assert_same_as_plain(scenario)
    cache = torch.ones(LARGE, D)
    assert peak_bytes(lambda: scenario(checkpoint, cache)) < cache.nbytes / 2


def test_a_large_cache_that_takes_gradients():
    def scenario(ck):
        model, x, cache = mlp(), rows(), torch.zeros(LARGE, D)

        def attend(x, at):
            cache[at : at + 6] = model(x)
            return cache[: at + 6].sum(0).sin() * x

        return finish(model, ck(attend, ck(attend, x, 0), 6), cache)

    assert_same_as_plain(scenario)


def test_a_large_buffer_that_is_first_written_late_is_written_once():
    class Averaging(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * self.codebook[5].exp()
            if self.training:
                self.codebook.data[5] += 1
            return y.sin()

    def scenario(ck):
        model = Averaging(D, D)
        model.codebook = nn.Buffer(torch.zeros(LARGE, D))
        return [finish(model, ck(model.train(mode), rows())) for mode in (False, False, True, True)]

    assert_same_as_plain(scenario)


def test_an_activation_that_is_overwritten_by_no_op():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.detach().numpy()[:] *= 2
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    def scenario(ck):
        model = mlp()
        return [finish(model, ck(lambda x: model(Doubled.apply(x)), rows(LARGE) + 1)) for _ in "ab"]

    assert_same_as_plain(scenario)


def test_others_may_write_the_part_of_a_cache_that_a_region_does_not_read():
    def scenario(ck, at=100):
        model, cache = mlp(), torch.ones(LARGE, D)
        output = ck(lambda x: model(x * cache[:64].sum(0)), rows())
        cache[at, 0] = 1.0001
        return finish(model, output)

    assert_same_as_plain(scenario)
    with pytest.raises(CheckpointError, match="'cache' has been modified by an inplace operation"):
        scenario(checkpoint, at=7)


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand, lambda: torch.rand(()).item()])
def test_another_threads_draws_are_not_rewound(draw):
    model, drawn = mlp(), []
    loaders = [threading.Thread(target=lambda: drawn.append(draw())) for _ in range(4)]

    def region(x):
        (loader := loaders.pop()).start()
        loader.join()
        return model(x)

    for _ in range(2):
        checkpoint(region, rows()).sum().backward()
    assert len({*drawn, draw()}) == 5


@contextlib.contextmanager
def another_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def forked_noise():
    with torch.random.fork_rng():
        return torch.rand(D)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: 1 + 0 * random.random(),
        lambda: 1 + 0 * numpy.random.rand(),
        lambda: 1 + 0 * torch.rand(D),
        functools.partial(random.random),
        forked_noise,
    ],
)
def test_a_regions_own_draws_are_rewound_beside_another_thread(noise):
    def scenario(ck):
        model = mlp()
        return [
            finish(model, ck(lambda x: model(x * noise()), rows()) * torch.rand(D)) for _ in "ab"
        ]

    with another_thread():
        assert_same_as_plain(scenario)


def some_noise():
    return torch.rand(8)


@pytest.mark.parametrize(
    "hide",
    [
        lambda: functools.partial(torch.rand, D),
        lambda: lambda: torch.ops.aten.rand([D]),
        lambda: torch.compile(some_noise, backend="aot_eager"),
        lambda: torch.compile(some_noise),
        lambda: script(some_noise),
    ],
)
def test_a_hidden_draw_that_changes_no_saved_tensor_is_rewound_beside_another_thread(hide):
    noise = hide()

    def scenario(ck):
        model = mlp()
        result = finish(model, ck(lambda x: model(x + 0 * noise().sum()), rows()))
        return result, torch.rand(3)

    with another_thread():
        assert_same_as_plain(scenario)


def decay(average, x):
    average.mul_(0.5).add_(x.detach().mean())
    return x + average[:D]


compiled_decay = torch.compile(decay)


class Decaying(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.average = nn.Linear(D, D), nn.Buffer(torch.ones(2**15))

    def forward(self, x):
        return self.layer(decay(self.average, x))


@pytest.mark.parametrize("compiles", ["in place", "a wrapper", "a global"])
def test_compiled_code_that_reads_and_writes_a_large_buffer_does_so_once(compiles):
    def scenario(ck):
        model = region = Decaying()
        if compiles == "in place":
            model.compile()
        elif compiles == "a wrapper":
            region = torch.compile(model)
        else:
            region = lambda x: model.layer(compiled_decay(model.average, x))  # noqa: E731
        return [finish(model, ck(region, ck(region, rows()))) for _ in range(3)]

    assert_same_as_plain(scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.uint8])
def test_a_change_to_a_large_buffer_that_keeps_its_sum_is_refused(dtype):
    table = torch.arange(2**17).remainder(200).add(1).to(dtype)
    loss = checkpoint(lambda x: x.sin() * table.sum().real, rows(), determinism_check="none").sum()
    table.copy_(table.flip(0))
    with pytest.raises(remat.CheckpointError, match="'table' has been modified"):
        loss.backward()


@pytest.mark.parametrize("by_class", [False, True])
def test_an_object_can_be_exempt(by_class):
    meter = types.SimpleNamespace(runs=torch.zeros(()))
    with remat.never_rewind(type(meter) if by_class else meter):
        checkpoint(lambda x: (meter.runs.add_(1), x.sin())[1], rows()).sum().backward()
    checkpoint(lambda x: (meter.runs.add_(1), x.sin())[1], rows()).sum().backward()
    assert meter.runs == 2 + 1


def test_an_object_can_be_registered():
    def scenario(ck):
        model, schedule = mlp(), {"calls": 0}

        def region(x):
            schedule["calls"] += 1
            return model(x * schedule["calls"])

        with remat.always_rewind(schedule):
            return finish(model, ck(region, ck(region, rows())), schedule)

    assert_same_as_plain(scenario)


@pytest.mark.parametrize("function", [remat.always_rewind, remat.never_rewind])
def test_a_number_cannot_be_registered(function):
    with pytest.raises(TypeError, match="that holds it"):
        function(3)


def test_an_op_that_must_be_saved_runs_once_though_each_output_has_a_backward():
    runs = []

    @torch.library.custom_op("remat_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        runs.append(None)
        return 2 * x

    doubled.register_autograd(lambda ctx, gradient: 2 * gradient)
    a, b, policy = rows(), rows(), [torch.ops.remat_tests.doubled.default]
    for output in checkpoint(lambda: (doubled(a).sin(), doubled(b).sin()), policy=policy):
        output.sum().backward()
    assert len(runs) == 2
    torch.testing.assert_close(b.grad, 2 * (2 * b).cos())


class Stateful(nn.Linear):
    """A layer with one kind of state, which it writes from some call on, and may also read."""

    KINDS = "number", "rebound", "small", "large", "list", "dict", "memo", "draw", "norm"

    def __init__(self, kind, reads, first):
        super().__init__(D, D)
        self.kind, self.reads, self.first, self.step = kind, reads, first, 0
        self.number, self.rebound, self.memo = 0, torch.zeros(D), None
        self.small, self.large = nn.Buffer(torch.zeros(D)), nn.Buffer(torch.zeros(LARGE, D))
        self.list, self.dict, self.norm = [torch.zeros(D)], {0: torch.zeros(D)}, nn.BatchNorm1d(D)

    def state(self):
        total = self.number + self.rebound + self.small + self.large[1]
        return total + sum(self.list) + sum(self.dict.values())

    def forward(self, x):
        y = super().forward(x) + (self.state() if self.reads else 0)
        return (self.write(y, y.detach().mean(0)) if self.step >= self.first else y).tanh()

    def write(self, y, value):
        match self.kind:
            case "number":
                self.number += 1
            case "rebound":
                self.rebound = self.rebound + value
            case "small" | "large":
                getattr(self, self.kind).data[1:2] += value.sum()
            case "list":
                self.list.append(value)
            case "dict":
                self.dict[len(self.dict)] = value
            case "memo":
                self.memo = torch.arange(D) / D if self.memo is None else self.memo
                return y * self.memo
            case "draw":
                return y * torch.rand(D) * random.random()
            case "norm":
                return self.norm(y)
        return y


@pytest.mark.parametrize("seed", range(40))
def test_random_regions_with_state(seed):
    def scenario(ck):
        rng = random.Random(seed)
        kinds = rng.choices(Stateful.KINDS, k=4)
        layers = [Stateful(kind, rng.random() < 0.5, rng.randrange(3)) for kind in kinds]
        model, seen = nn.Sequential(*layers), []
        parts = [model[:2], lambda x: ck(layers[2], layers[3](x)), layers[0]]
        regions = rng.choices(parts, k=3)
        for step in range(3):
            x = rows(rng.choice([6, LARGE]))
            for layer in layers:
                layer.step = step
            for region in regions:
                x = ck(region, x)
            x.square().mean().backward()
            seen.append(
                [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]
            )
        return seen, [*model.buffers()], [layer.state() for layer in layers]

    assert_same_as_plain(scenario)
    # Where PyTorch's checkpoint is right too, it takes no less memory.
    with contextlib.suppress(AssertionError, RuntimeError):
        peaks = None
        torch.testing.assert_close(*(seeded(scenario, ck)[0] for ck in (pytorchs, direct)))
        peaks = [peak_bytes(functools.partial(scenario, ck)) for ck in (checkpoint, pytorchs)]
    assert peaks is None or peaks[0] <= 1.02 * peaks[1]


def seeded(scenario, ck):
    torch.manual_seed(0)
    random.seed(0)
    return scenario(ck)


def test_a_replays_own_tensors_are_not_taken_for_an_input_that_was_freed():
    """An inner region's input is dropped, and the allocator may give its address to a mask."""

    def gradient(run):
        class Masked(nn.Module):
            def forward(self, x):
                for _ in range(8):
                    x = x * torch.empty_like(x).bernoulli_(0.9)
                return x.sin()

        def outer(x):
            for _ in range(4):
                x = run(Masked(), x.cos())
            return x

        torch.manual_seed(0)
        run(outer, x := torch.ones(8 * LARGE, requires_grad=True)).sum().backward()
        return x.grad

    expected = gradient(direct)
    for _ in range(30):
        torch.testing.assert_close(gradient(checkpoint), expected, rtol=0, atol=0)
