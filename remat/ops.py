"""What remat knows about each op, beyond what its schema and tags say.

Every pass looks its ops up here. One that has no row is treated with caution: it is not sliced, its
scratch space is measured, and whether it is pointwise is read from its tags.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import torch

from remat._torch import HigherOrderOperator, OpOverload


class Trait(Flag):
    """Something that is true of an op, and that some pass asks about."""

    NONE = 0

    MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()  # fused, so that it holds no scores
    HEAVY = MATMUL | CONVOLUTION | ATTENTION

    VIEW = auto()  # its result shares its operand's memory
    RESHAPE = auto()  # keeps its operand's elements, in their order
    MAY_COPY = auto()  # a reshape that is a view only at some strides
    COPY = auto()  # keeps its operand's values, perhaps in another dtype or layout
    FILL = auto()  # makes a tensor from its size alone
    ZEROS = auto()
    CONSTANT = auto()  # fills a tensor with its `fill_value`
    LOOKUP = auto()  # reads only as much of its operand as it returns
    ELEMENTWISE = auto()  # Inductor can inline it, though it lacks the pointwise tag
    LOSS = auto()  # hides a sum, which slicing has to see
    IGNORES_STRIDES = auto()  # takes some operands, such as saved statistics, to be contiguous

    CHOOSES = auto()  # a rounding difference in its input could change its result entirely
    UNSTABLE = auto()  # a second run on the same input may give another result
    SEEDS = auto()  # draws the seeds of Inductor's random ops
    SEEDED = auto()  # draws from a seed that is an input, so that a second run gives the same
    PURE = auto()  # a higher-order op with no effect but its body's

    NO_SCRATCH = auto()  # on a GPU it allocates only its results
    MAKES_DENSE = auto()  # on a GPU it also copies each operand that is not contiguous
    PLAIN_BACKWARD = auto()  # run eagerly, its derivative needs no temporary
    FLOAT32_ON_GPU = auto()  # CUDA's autocast runs it in float32, and the CPU's leaves it alone


Terms = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class OpInfo:
    """One row of the table."""

    traits: Trait = Trait.NONE
    rule: str = ""  # how an axis passes through it: a name in `chunking/rules.py`
    terms: Terms = ()  # if it is a sum of products: the arguments in each of which it is linear
    work: int = 1  # simple operations for each element


_T = Trait
_FIRST: Terms = ((0,),)
_PRODUCT: Terms = ((0, 1),)
_SUM: Terms = ((0,), (1,))
_FUSES = _T.ELEMENTWISE | _T.NO_SCRATCH
_RESHAPE = _T.VIEW | _T.RESHAPE
_SDPA = "_scaled_dot_product"

# The names of aten's ops have no namespace, and a row covers all overloads.
_ROWS = {
    # Matmuls, convolutions and attention.
    "mm bmm": OpInfo(_T.MATMUL | _T.PLAIN_BACKWARD, "product", _PRODUCT),
    "mv": OpInfo(rule="product", terms=_PRODUCT),
    "addmm": OpInfo(_T.MATMUL | _T.PLAIN_BACKWARD, "product_and_bias", ((0,), (1, 2))),
    "baddbmm": OpInfo(_T.MATMUL, "product_and_bias", ((0,), (1, 2))),
    "_int_mm _scaled_mm _grouped_mm _scaled_grouped_mm": OpInfo(_T.MATMUL),
    "convolution convolution_backward": OpInfo(_T.CONVOLUTION, "convolution"),
    f"""{_SDPA}_flash_attention_for_cpu {_SDPA}_flash_attention_for_cpu_backward
    {_SDPA}_flash_attention {_SDPA}_flash_attention_backward
    {_SDPA}_efficient_attention {_SDPA}_efficient_attention_backward
    {_SDPA}_cudnn_attention {_SDPA}_cudnn_attention_backward""": OpInfo(_T.ATTENTION, "attention"),
    f"""{_SDPA}_fused_attention_overrideable {_SDPA}_fused_attention_overrideable_backward
    higher_order::flex_attention_backward""": OpInfo(_T.ATTENTION),
    "higher_order::flex_attention": OpInfo(_T.ATTENTION | _T.PURE),
    # Views.
    "view _unsafe_view reshape": OpInfo(_RESHAPE | _T.MAY_COPY),
    "squeeze unsqueeze": OpInfo(_RESHAPE),
    "_reshape_alias as_strided": OpInfo(_T.VIEW),
    "alias expand": OpInfo(_T.VIEW, "pointwise"),
    "permute t transpose": OpInfo(_T.VIEW, "permute"),
    "slice split split_with_sizes": OpInfo(_T.VIEW, "along_dim"),
    "select unbind": OpInfo(_T.VIEW, "reduce"),
    # Copies and fills.
    "clone": OpInfo(_T.COPY | _FUSES | _T.PLAIN_BACKWARD, "pointwise", _FIRST),
    "_to_copy": OpInfo(_T.COPY | _T.NO_SCRATCH | _T.PLAIN_BACKWARD, "pointwise", _FIRST),
    "prims::convert_element_type": OpInfo(_T.COPY | _FUSES, "pointwise", _FIRST),
    "copy": OpInfo(_FUSES, "pointwise", _SUM),
    "full": OpInfo(_T.FILL | _T.CONSTANT | _FUSES, "pointwise"),
    "zeros": OpInfo(_T.FILL | _T.ZEROS | _T.NO_SCRATCH, "pointwise"),
    "ones empty": OpInfo(_T.FILL | _T.NO_SCRATCH, "pointwise"),
    "full_like": OpInfo(_T.CONSTANT | _T.NO_SCRATCH, "pointwise"),
    "zeros_like": OpInfo(_T.ZEROS | _T.NO_SCRATCH, "pointwise"),
    "ones_like empty_like fill detach": OpInfo(_T.NO_SCRATCH, "pointwise"),
    "new_full": OpInfo(_T.CONSTANT | _T.NO_SCRATCH, "new"),
    "new_zeros": OpInfo(_T.ZEROS | _T.NO_SCRATCH, "new"),
    "new_ones new_empty": OpInfo(_T.NO_SCRATCH, "new"),
    "scalar_tensor arange lift_fresh_copy repeat prims::iota": OpInfo(_FUSES),
    "constant_pad_nd": OpInfo(_FUSES, "pad", ((0,), (2,))),
    "slice_scatter": OpInfo(_FUSES, "along_dim", _SUM),
    "select_scatter": OpInfo(_FUSES, "reduce", _SUM),
    "slice_backward cat": OpInfo(_T.NO_SCRATCH, "along_dim"),
    "select_backward": OpInfo(_T.NO_SCRATCH, "reduce"),
    "flip": OpInfo(_T.NO_SCRATCH, "along_dim", _FIRST),
    "roll": OpInfo(rule="along_dim", terms=_FIRST),
    "prims::rev": OpInfo(_T.ELEMENTWISE, "along_dim", _FIRST),
    # Indexing.
    "embedding": OpInfo(_T.LOOKUP | _T.ELEMENTWISE | _T.MAKES_DENSE, "embedding"),
    "gather": OpInfo(_T.LOOKUP | _FUSES, "gather", _FIRST),
    "index": OpInfo(_T.LOOKUP | _T.ELEMENTWISE, "index", _FIRST),
    "index_select": OpInfo(_T.LOOKUP),
    "_unsafe_index": OpInfo(_T.ELEMENTWISE, "index", _FIRST),
    "index_put _unsafe_index_put": OpInfo(rule="index", terms=((0,), (2,))),
    "scatter scatter_add": OpInfo(rule="along_dim", terms=((0,), (3,))),
    # Pointwise ops.
    "add": OpInfo(_T.PLAIN_BACKWARD, terms=_SUM),
    "sub": OpInfo(terms=_SUM),
    "neg": OpInfo(terms=_FIRST),
    "mul": OpInfo(terms=_PRODUCT),
    "div": OpInfo(terms=_FIRST, work=4),
    "prims::fma": OpInfo(_T.ELEMENTWISE, "pointwise", ((0, 1), (2,))),
    "where": OpInfo(rule="pointwise", terms=((1,), (2,))),
    "masked_fill": OpInfo(_T.NO_SCRATCH, "pointwise", ((0,), (2,))),
    "relu": OpInfo(_T.PLAIN_BACKWARD),
    "sqrt": OpInfo(work=4),
    "pow": OpInfo(_T.FLOAT32_ON_GPU),
    "rsqrt reciprocal": OpInfo(_T.FLOAT32_ON_GPU, work=4),
    "exp expm1 log log1p log2 log10 softplus": OpInfo(_T.FLOAT32_ON_GPU, work=10),
    "exp2 sigmoid silu sin cos elu": OpInfo(work=10),
    "erf gelu": OpInfo(work=16),
    "tanh mish": OpInfo(work=40),
    "gelu_backward silu_backward": OpInfo(_T.NO_SCRATCH, "pointwise", work=16),
    """floor_divide hardswish elu_backward leaky_relu_backward softplus_backward mish_backward
    hardtanh_backward hardswish_backward hardsigmoid_backward native_dropout_backward""": OpInfo(
        _T.NO_SCRATCH, "pointwise"
    ),
    "glu glu_backward": OpInfo(rule="along_dim"),
    # Reductions, scans and softmax.
    "sum": OpInfo(_T.PLAIN_BACKWARD | _T.FLOAT32_ON_GPU, "reduce", _FIRST, work=4),
    "mean": OpInfo(_T.PLAIN_BACKWARD, "reduce", _FIRST, work=4),
    "amax": OpInfo(rule="reduce", work=4),
    "var_mean": OpInfo(rule="reduce", work=10),
    "amin any all prod var std": OpInfo(rule="reduce"),
    "logsumexp linalg_vector_norm": OpInfo(rule="reduce"),
    "cumsum": OpInfo(_T.FLOAT32_ON_GPU, "along_dim", _FIRST),
    "softmax log_softmax": OpInfo(_T.FLOAT32_ON_GPU),
    "_softmax _log_softmax": OpInfo(_T.MAKES_DENSE | _T.PLAIN_BACKWARD, "along_dim", work=16),
    "_log_softmax_backward_data": OpInfo(_T.MAKES_DENSE, "along_dim"),
    "_safe_softmax _softmax_backward_data prims::prepare_softmax_online": OpInfo(rule="along_dim"),
    # Choices.
    "argmax argmin max min": OpInfo(_T.CHOOSES, "reduce"),
    "sort": OpInfo(_T.CHOOSES, "along_dim"),
    "kthvalue mode median": OpInfo(_T.CHOOSES),
    "topk": OpInfo(_T.UNSTABLE, "along_dim"),
    # Norms and pooling.
    "layer_norm group_norm": OpInfo(_T.FLOAT32_ON_GPU),
    "native_layer_norm": OpInfo(rule="layer_norm", work=8),
    "native_layer_norm_backward": OpInfo(_T.IGNORES_STRIDES, "layer_norm"),
    "native_group_norm": OpInfo(_T.IGNORES_STRIDES, "group_norm", work=8),
    "native_group_norm_backward": OpInfo(_T.IGNORES_STRIDES, "group_norm"),
    "_native_batch_norm_legit_functional": OpInfo(work=8),
    """max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward""": OpInfo(rule="pool"),
    "prims::_low_memory_max_pool_with_offsets": OpInfo(rule="by_sample"),
    "prims::_low_memory_max_pool_offsets_to_indices": OpInfo(_T.ELEMENTWISE, "by_sample"),
    "upsample_nearest1d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d": OpInfo(
        _T.FLOAT32_ON_GPU
    ),
    # Losses.
    "nll_loss nll_loss2d": OpInfo(_T.PLAIN_BACKWARD),
    "nll_loss_forward nll_loss_backward": OpInfo(_T.LOSS | _T.MAKES_DENSE),
    """nll_loss2d_forward nll_loss2d_backward mse_loss mse_loss_backward smooth_l1_loss
    smooth_l1_loss_backward huber_loss huber_loss_backward soft_margin_loss soft_margin_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits""": OpInfo(
        _T.LOSS
    ),
    # remat's own, which add to a weight's `.grad`.
    "remat::addmm_to_grad": OpInfo(_T.MATMUL),
    "remat::add_to_grad remat::add_rows_to_grad": OpInfo(),
    # And those in the bodies of its loops.
    "remat::add_product": OpInfo(_T.MATMUL),
    "remat::add_term": OpInfo(),
    "remat::random_at": OpInfo(_T.SEEDED, "pointwise"),
    # Inductor's random numbers, and control flow.
    "prims::inductor_seeds prims::inductor_seed prims::inductor_rand_eager_offsets": OpInfo(
        _T.SEEDS
    ),
    "prims::inductor_random prims::inductor_randint prims::inductor_lookup_seed": OpInfo(_T.SEEDED),
    """higher_order::cond higher_order::scan higher_order::map_impl higher_order::while_loop
    higher_order::associative_scan""": OpInfo(_T.PURE),
}

TABLE = {name: row for names, row in _ROWS.items() for name in names.split()}
_UNKNOWN = OpInfo()


def name_of(op: object) -> str:
    """Returns the name that the table has, or would have, for an op. Anything else gets ""."""
    if isinstance(op, HigherOrderOperator):
        return f"higher_order::{op.name()}"
    if isinstance(op, OpOverload):
        return op.name().partition(".")[0].removeprefix("aten::")
    return ""


def info(op: object) -> OpInfo:
    return TABLE.get(name_of(op), _UNKNOWN)


def has(op: object, traits: Trait) -> bool:
    """Returns whether the op has any of these traits."""
    return bool(info(op).traits & traits)


def is_pointwise(op: object) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


def names_with(traits: Trait) -> list[str]:
    return [name for name, row in TABLE.items() if row.traits & traits]


def ops_with(traits: Trait) -> list[Any]:
    """Returns the ops of this release of PyTorch that have any of these traits, as packets."""
    places = (name.rpartition("::") for name in names_with(traits))
    found = (getattr(getattr(torch.ops, space or "aten"), name, None) for space, _, name in places)
    return [op for op in found if op is not None]
