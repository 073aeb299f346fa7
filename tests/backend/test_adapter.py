"""The adapter to Inductor fails closed: what it cannot follow is an error, and never a small peak."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.codegen import wrapper
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

import remat
from remat._torch.inductor.patches import Patches


@pytest.fixture(autouse=True)
def _no_caches():
    with config.patch(fx_graph_cache=False):
        yield


def step(**options):
    """Matmuls alone, so that no kernel has to be built."""
    backend, weight = remat.remat_backend(), torch.ones(8, 8, requires_grad=True)
    product = torch.compile(lambda w: w @ w @ w, backend=backend, options=options)(weight)
    product.backward(torch.ones(8, 8))
    return backend.report()


class StrangeLine(wrapper.WrapperLine):
    def codegen(self, code):
        pass


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (StrangeLine(), "unknown kind, StrangeLine"),
        ("kept = torch.empty(99)", "unknown line, 'kept"),
    ],
)
def test_a_line_that_the_audit_does_not_know_is_an_error(line, message):
    def write(scheduled):
        V.graph.wrapper_code.writeline(line)
        return scheduled

    with pytest.raises(remat.RematError, match=message):
        step(_post_fusion_custom_pass=write)


def test_an_audit_that_inductor_no_longer_calls_is_an_error(monkeypatch):
    generate = wrapper.PythonWrapperCodegen.generate

    def without_the_patch(self, *args):
        del self.run_wrapper_ir_passes
        return generate(self, *args)

    monkeypatch.setattr(wrapper.PythonWrapperCodegen, "generate", without_the_patch)
    with pytest.raises(remat.RematError, match="the audit did not run"):
        step()


def test_a_patch_that_inductor_no_longer_calls_is_an_error(monkeypatch):
    codegen = Scheduler.codegen

    def without_the_patch(self):
        del self.free_buffers
        return codegen(self)

    monkeypatch.setattr(Scheduler, "codegen", without_the_patch)
    with pytest.raises(remat.RematError, match="never called free_buffers"):
        step()


def test_a_method_that_is_gone_cannot_be_patched():
    with pytest.raises(remat.RematError, match="object has no method can_fuse"):
        Patches().replace(object(), "can_fuse", print)


def test_the_users_own_passes_still_run():
    ran = []

    def note(name):
        return lambda given: (ran.append(name), given)[1]

    names = ["post_grad_custom_pre_pass", "_pre_fusion_custom_pass", "_post_fusion_custom_pass"]
    assert step(**{name: note(name) for name in names}).peak_bytes == step().peak_bytes > 0
    assert ran == 2 * names


@pytest.mark.parametrize("name", ["cpp_wrapper", "fx_wrapper"])
def test_another_wrapper_is_refused_by_name(name):
    with pytest.raises(remat.RematError, match=f"Turn {name} off"):
        step(**{name: True})


def test_a_replayed_op_can_read_an_expanded_tensor():
    strides = []

    @torch.library.custom_op("adapter::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        strides.append(x.stride())
        return x + torch.rand(x.shape)

    noisy.register_fake(lambda x: x.new_empty(x.shape))
    weight = torch.ones(4, 8, requires_grad=True)
    backend = remat.remat_backend(remat.policies.save_nothing())
    loss = torch.compile(
        lambda w: (w * noisy((w.detach()[:1] * 2).expand(4, 8))).sum(), backend=backend
    )(weight)
    loss.backward()
    assert strides == [(0, 1)] * 2
    torch.testing.assert_close(weight.grad.sum(), loss)
