"""Fine-tunes distilgpt2 on Python's reference manual, with plain torch.compile and under budgets."""

import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
import transformers

from remat import measure, remat_backend

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 4, 6, 256
SHARE_OF_PLAIN_PEAK, SHARE_WITH_SLICING = 0.7, 0.5
MIB = 2**20


class LossOnly(torch.nn.Module):
    """Logits that are returned stay in memory through backward, and training does not need them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss


def load():
    """The model, with dropout off so that both runs see the same numbers, and its batches."""
    text = "\n".join(topics.values())[:100_000]
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    except OSError:
        print(f"{MODEL} could not be downloaded, so this run has random weights and reads bytes.")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **no_dropout))
        tokens = list(text.encode())
    batches = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(STEPS, BATCH, LENGTH)
    return LossOnly(model).train(), batches


class Run:
    def __init__(self, name, model, backend, batch):
        self.name, self.losses, self.seconds = name, [], []
        model = copy.deepcopy(model)
        self.compiled = torch.compile(model, backend=backend)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        print(f"compiling: {name}", flush=True)
        for _ in range(2):  # with a graph break, remat settles its plans in the second step
            self.compiled(batch).backward()
            self.optimizer.zero_grad()
        self.peak = measure(lambda: self.compiled(batch).backward(), batch.device).peak_bytes
        self.optimizer.zero_grad()

    def step(self, batch):
        start = time.perf_counter()
        loss = self.compiled(batch)
        loss.backward()
        self.losses.append(loss.item())  # waits for the device
        self.seconds.append(time.perf_counter() - start)
        self.optimizer.step()
        self.optimizer.zero_grad()


def main():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model, batches = (each.to(device) for each in load())

    plain = Run("torch.compile", model, "inductor", batches[0])
    budget = int(SHARE_OF_PLAIN_PEAK * plain.peak)
    backend = remat_backend(budget=budget)
    ours = Run(f"remat, budget {budget / MIB:.0f} MiB", model, backend, batches[0])

    # Left unset, this is logged between the logits and the loss, which breaks the graph there.
    model.model.loss_type = "ForCausalLM"
    budget = int(SHARE_WITH_SLICING * plain.peak)
    backend = remat_backend(budget=budget, slicing=True)
    sliced = Run(f"slicing, budget {budget / MIB:.0f} MiB", model, backend, batches[0])
    for batch in batches:
        for run in (plain, ours, sliced):
            run.step(batch)

    print(f"\n{backend.report()}\n\n{'':24}{'peak MiB':>9}{'step s':>8}  losses")
    for run in (plain, ours, sliced):
        losses = " ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{run.name:24}{run.peak / MIB:9.0f}{statistics.median(run.seconds):8.2f}  {losses}")


if __name__ == "__main__":
    main()
