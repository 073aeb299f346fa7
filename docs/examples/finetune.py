"""Fine-tunes distilgpt2's blocks on Python's manual: plainly, with checkpointing, and under remat."""

import copy
import time
from pydoc_data.topics import topics

import torch
import transformers

import remat

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 3, 4, 256
BUDGET = "256MiB"
STARTED = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", flush=True)


def load():
    """The model, with dropout off so that all runs see the same numbers, and its batches."""
    text = "\n".join(topics.values())[:100_000]
    options = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    except OSError:
        say(f"{MODEL} could not be downloaded, so this run has random weights and reads bytes.")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **options))
        tokens = list(text.encode())
    model.get_input_embeddings().requires_grad_(False)  # and with them the head, which is tied
    return model.train(), torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(STEPS, BATCH, LENGTH)


def train(name, model, batches):
    """Returns a row of the table: the highest peak of any step, the last one's time, and the losses."""
    optimizer, losses, steps = torch.optim.AdamW(model.parameters(), lr=5e-5), [], []

    def step(ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        losses.append(f"{loss.item():.4f}")

    for number, ids in enumerate(batches, 1):
        say(f"{name}: step {number} of {STEPS}")
        steps.append(remat.measure(lambda ids=ids: step(ids), ids.device))
        optimizer.step()
        optimizer.zero_grad()
    peak = max(each.peak_bytes for each in steps) / 2**20
    return f"{name:24}{peak:9.0f}{steps[-1].seconds:8.2f}  {' '.join(losses)}"


def main():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    gpu = torch.accelerator.current_accelerator(check_available=True)
    say(f"loading {MODEL}")
    model, batches = (each.to(gpu or "cpu") for each in load())
    rows = [train("plain", copy.deepcopy(model), batches)]

    by_hand = copy.deepcopy(model)
    by_hand.activation_checkpointing_enable()
    rows.append(train("gradient checkpointing", by_hand, batches))

    compiler = "inductor" if gpu else "aten"  # which spares a CPU minutes of compiling C++
    options = {"budget": BUDGET, "slicing": True, "compiler": compiler}
    backend = remat.huggingface.compile_for_training(model, **options)
    rows.append(train(f"remat, budget {BUDGET}", model, batches))

    print(f"\n{backend.report()}\n\n{'':24}{'peak MiB':>9}{'step s':>8}  losses", *rows, sep="\n")


if __name__ == "__main__":
    main()
