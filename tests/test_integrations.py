"""The entry point, Hugging Face and Lightning, each against the real library."""

import copy
import functools
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers

import remat
from remat import versions
from remat.huggingface.switches import without_own_checkpointing
from tests.support import Stack, measure_steps, peak_bytes


def test_the_backend_is_found_by_its_name_and_takes_options():
    model, x, seen = Stack(), torch.randn(1024, 16), []

    def policy(ctx, op, *args, **kwargs):
        seen.append((torch._inductor.config.max_autotune, torch._inductor.config.size_asserts))

    options = {"budget": "1.5MiB", "compiler": "aten", "policy": policy}
    inductors = {"mode": "max-autotune-no-cudagraphs", "size_asserts": False}
    run = torch.compile(model, backend="remat", options=options | inductors)
    run(x).backward()
    model.zero_grad()
    assert peak_bytes(lambda: run(x).backward()) <= remat.last_report().peak_bytes <= 1.5 * 2**20
    assert set(seen) == {(True, False)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgte": "1GiB"}, "Did you mean 'budget'"),
        ({"budget": 6}, "ambiguous"),
        ({"mode": "fast"}, "Unrecognized mode"),
    ],
)
def test_a_wrong_option_is_an_error_at_the_first_step(options, message):
    with pytest.raises(ValueError, match=message):
        torch.compile(Stack(depth=1), backend="remat", options=options)(torch.randn(4, 16))


def test_another_release_of_torch_is_named_at_first_use(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        versions._warn_once.cache_clear()
        remat.remat_backend()
    monkeypatch.setattr(torch, "__version__", "2.4.1+cpu")
    with pytest.warns(UserWarning, match=r"this is torch 2\.4\.1"):
        remat.remat_backend()


def test_a_release_that_remat_cannot_be_imported_beside_is_named_in_the_error():
    old_torch = "torch.__version__ = '2.4.1'; del torch.utils.checkpoint.GraphExecGroup"
    program = f"import torch.utils.checkpoint; {old_torch}; import remat"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ImportError: remat works with") and "this is torch 2.4.1" in error


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=4096, n_embd=16, n_layer=1, n_head=2, **no_dropout, **ends
    )
    return transformers.GPT2LMHeadModel(config)


def test_lora_under_trainer_has_the_losses_of_a_plain_run_and_saves_as_one(tmp_path):
    peft = pytest.importorskip("peft")
    base = gpt2()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    plain = peft.get_peft_model(copy.deepcopy(base), lora)
    ours, logits = copy.deepcopy(plain), 4 * 128 * 4096 * 4
    options = {"budget": logits // 2, "slicing": True, "compiler": "aten"}
    backend = remat.huggingface.compile_for_training(ours, **options)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (24, 128))]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=3,
            learning_rate=0.01, logging_steps=1, use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
        return torch.tensor([*losses, trainer.evaluate()["eval_loss"]])

    torch.testing.assert_close(train(plain), train(ours))
    assert backend.report().sliced
    ids = torch.randint(4096, (4, 128))
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-3")
    torch.testing.assert_close(loaded(ids).logits, ours.eval()(ids).logits)

    def step():
        ours.train()(
            input_ids=ids, labels=ids, num_items_in_batch=ids.count_nonzero()
        ).loss.backward()

    step()
    assert peak_bytes(step) <= logits // 2


def test_a_copy_of_a_compiled_model_trains_its_own_weights():
    model, ids = gpt2().train(), torch.randint(4096, (1, 8))
    remat.huggingface.compile_for_training(model, compiler="aten")
    twin = copy.deepcopy(model)
    output = twin(ids, labels=ids)
    output.loss.backward()
    assert output.logits is None
    assert model.lm_head.weight.grad is None
    assert twin.lm_head.weight.grad is not None


def test_a_replica_for_data_parallel_runs_its_own_weights_and_says_that_it_has_no_budget():
    model, ids = gpt2().train(), torch.randint(4096, (1, 8))
    remat.huggingface.compile_for_training(model, budget="1GiB", compiler="aten")
    with pytest.warns(UserWarning, match="no policy or budget.*torchrun"):
        replica = pickle.loads(pickle.dumps(model))._replicate_for_data_parallel()
    replica.lm_head = head = torch.nn.Linear(16, 4096)
    replica(ids, labels=ids).loss.backward()
    assert head.weight.grad is not None


def test_an_error_names_the_checkpointing_that_was_left_on_and_gives_each_remedy_once():
    model, ids = gpt2().train(), torch.randint(4096, (4, 32))
    model.config.use_cache = True  # as by default
    model.gradient_checkpointing_enable()
    backend = remat.remat_backend(budget="2MiB", slicing=True, compiler="aten")
    with pytest.raises(remat.BudgetError, match="gradient_checkpointing_disable") as raised:
        torch.compile(model, backend=backend)(ids, labels=ids).loss.backward()
    assert str(raised.value).count("return only") <= 1


def test_checkpointing_that_was_left_on_is_taken_over():
    model, ids = gpt2().train(), torch.randint(4096, (4, 32))
    model.transformer.wte.requires_grad_(False)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()  # a second hook, as TRL adds one in each step
    backend = remat.huggingface.compile_for_training(model, budget="1GiB", compiler="aten")
    model(ids, labels=ids).loss.backward()
    (graph,) = backend.report().graphs
    assert not graph.added_compute
    assert model.is_gradient_checkpointing
    assert model.transformer.wte(ids).requires_grad


@pytest.mark.parametrize("trains", [True, False])
def test_with_no_checkpointing_only_a_reference_pass_loses_the_embeddings_hook(trains):
    model, ids = gpt2().requires_grad_(False), torch.randint(4096, (1, 8))
    model.enable_input_require_grads()
    with torch.set_grad_enabled(trains), without_own_checkpointing(model):
        assert model.transformer.wte(ids).requires_grad == trains
    assert model.transformer.wte(ids).requires_grad


def test_a_mixture_of_experts_keeps_its_small_outputs_and_one_graph():
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=2,
        experts_implementation="batched_mm",
    )  # fmt: skip
    plain, ids = transformers.MixtralForCausalLM(config).train(), torch.randint(64, (2, 8))
    backend = remat.huggingface.compile_for_training(ours := copy.deepcopy(plain), compiler="aten")
    expected, output = (m(ids, labels=ids, output_router_logits=True) for m in (plain, ours))
    assert list(output) == ["loss", "aux_loss", "router_logits"]
    torch.testing.assert_close(dict(output), {name: expected[name] for name in output})
    assert len(backend.report().graphs) == 1


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)


def trained(model, folder, data, loss=None, **options):
    """Returns the losses of two steps under `Trainer`, and the peak of the second."""
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, max_steps=2, learning_rate=0.01, logging_steps=1,
        use_cpu=True, disable_tqdm=True, save_strategy="no", **options,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=data, compute_loss_func=loss)
    peaks = measure_steps(trainer)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:2]], peaks[-1]


@pytest.mark.parametrize("options", [{"label_smoothing_factor": 0.1}, {"loss": own_loss}])
def test_a_trainers_own_loss_is_sliced(options, tmp_path):
    plain, logits = gpt2(), 4 * 128 * 4096 * 4
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (8, 128))]
    ours = copy.deepcopy(plain)
    remat.huggingface.compile_for_training(ours, budget=logits // 2, slicing=True, compiler="aten")
    (expected, _), (losses, peak) = (trained(m, tmp_path, data, **options) for m in (plain, ours))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert peak <= logits // 2


def test_a_backend_has_a_name_that_trainer_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # in which `Trainer` may leave the name
    model, backend = gpt2(), remat.remat_backend(budget="1GiB", compiler="aten")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (8, 16))]
    trained(model, tmp_path, data, torch_compile_backend=remat.huggingface.backend_name(backend))
    assert backend.report().graphs


def test_a_forward_that_is_put_in_later_is_compiled_and_one_that_wraps_is_left():
    model, ids = gpt2(), torch.randint(4096, (1, 8))
    own = model.forward
    remat.huggingface.compile_for_training(model, compiler="aten")
    compiled = model.forward
    model.forward = wrapper = functools.wraps(compiled)(lambda **inputs: compiled(**inputs))
    assert model.train().forward is wrapper

    model.forward = lambda **inputs: own(**inputs)
    with pytest.warns(UserWarning, match="has replaced the model's forward"):
        model.train()
    assert model(input_ids=ids, labels=ids).logits is None

    model.forward = model.forward.original
    with pytest.warns(UserWarning, match="no policy or budget"):
        assert model(input_ids=ids, labels=ids).logits is not None


def test_remats_checkpoint_serves_as_a_models_own():
    plain, ids, asked = gpt2().train(), torch.randint(4096, (2, 16)), set()
    ours = copy.deepcopy(plain)
    remat.huggingface.checkpoint_layers(
        ours, lambda ctx, op, *args, **kwargs: asked.add(ctx.module)
    )
    for model in (plain, ours):
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, plain)))
    assert "mlp.c_fc" in asked


@pytest.mark.parametrize("whole", [False, True])
def test_lightning(whole):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Stack(depth=4)

        def training_step(self, batch, index):
            loss = self.net(batch)
            if not whole:  # Dynamo cannot trace it
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    plain, batches = Task(), list(torch.randn(3, 1024, 16))
    ours, backend = copy.deepcopy(plain), remat.remat_backend(budget="1.5MiB", compiler="aten")
    if not whole:
        ours.net.compile(backend=backend)
    for task in (plain, torch.compile(ours, backend=backend) if whole else ours):
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(task, iter(batches))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert backend.report().peak_bytes <= 1.5 * 2**20 < backend.report().baseline_peak_bytes
