"""The longest sequence that a LoRA fine-tune of an 8B Llama can take, by the card's memory.

It counts bytes alone, so the dry GPU serves as well as a real one. A step's peak is about linear in its
length. So a short step gives a first guess, which is lowered until a step is seen to fit.
"""

import gc
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

import remat
from bench.budgets import llama_8b_model
from remat.huggingface import compile_for_training

GIB = 2**30
CARDS = 24 * GIB, 80 * GIB
RESERVED = GIB  # by CUDA's context, and for gaps between tensors
ROUND = 1024  # tokens
PROBE = 64  # rounds


def run():
    # Tensors of 10 GB leave gaps in fixed segments, which end a step well before the card is full.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    rows = {}
    for label, (prepare, boldness) in CONTENDERS.items():
        beside, peak = _held(prepare, PROBE * ROUND, "min")
        for card in CARDS:
            limit = card - RESERVED
            rounds = int(boldness * PROBE * (limit - beside) / (peak - beside))
            while (held := _held(prepare, rounds * ROUND, limit)[1]) > limit:
                rounds -= max(rounds // 40, 1)
            name = f"{label}, {card // GIB} GiB"
            rows[name] = {"tokens": rounds * ROUND, "peak": held}
            print(f"{name}: {rounds * ROUND} tokens in {held / GIB:.1f} GiB", flush=True)
    return rows


def _held(prepare, length, limit):
    """Returns the bytes of the weights and the optimizer's state, and the most that the card holds."""
    import peft  # which the other benchmarks do not need

    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = peft.get_peft_model(
        llama_8b_model(), peft.LoraConfig(r=16, target_modules="all-linear")
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = (
        torch.optim.AdamW(trained, fused=True),
        torch.zeros(1, length, dtype=torch.long, device="cuda"),
    )
    beside = torch.cuda.memory_allocated() + 2 * sum(weight.nbytes for weight in trained)
    loss_of = prepare(model.train(), limit if limit == "min" else limit - beside)
    try:
        for _ in range(2):
            loss_of(ids).backward()
            optimizer.step()
            optimizer.zero_grad()
    except (remat.BudgetError, torch.OutOfMemoryError):
        return beside, float("inf")
    return beside, torch.cuda.max_memory_allocated()


def _by_hand(model, budget):
    """Hugging Face's checkpointing of every block, and a loss in checkpointed chunks."""
    model.activation_checkpointing_enable()
    llama = model.get_base_model()

    def chunk_loss(hidden, labels):
        return F.cross_entropy(llama.lm_head(hidden).float(), labels, reduction="sum")

    def loss_of(ids):
        # The dry GPU cannot tell that no sequences are packed, and would get a square mask for them.
        with mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None):
            hidden = llama.model(ids).last_hidden_state[0, :-1]
        chunks = zip(hidden.split(ROUND), ids[0, 1:].split(ROUND), strict=True)
        return sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks) / len(
            hidden
        )

    return loss_of


def _with_remat(**options):
    def prepare(model, budget):
        compile_for_training(model, budget=budget, slicing=True, **options)
        return lambda ids: model(input_ids=ids, labels=ids).loss

    return prepare


# With each, the share of the linear guess that is tried first. A try takes remat minutes, and many more
# at the very edge, where it plans the model whole. So its figures are lower bounds.
CONTENDERS = {
    "by hand": (_by_hand, 1.1),
    "remat": (_with_remat(), 0.92),
    "remat, offload": (_with_remat(cpu_offload=True), 0.92),
}
