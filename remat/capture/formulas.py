"""Follows tensors that are made from sizes alone, as formulas of their indices.

`torch.arange(n)` is `i`, and `torch.ones(n, n).tril()` is `1 if j <= i else 0`. A formula takes no
memory, and holds for every size. A tensor has none if an op that is not known here had a part in it.
"""

import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import sympy
import torch
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean

from remat import ops
from remat._torch import TorchDispatchMode, aot, storage_id

Index: TypeAlias = Sequence[sympy.Expr]
Formula: TypeAlias = Callable[[Index], Any]
"""Maps an element's index to its value: a sympy condition for a bool, and otherwise a number."""

# No score can make up for adding this, or the least number of a narrower dtype.
_MASKED = -1e30
# Numbers of these dtypes are followed exactly. Others may only be constants, which are checked.
_EXACT = (torch.bool, torch.int32, torch.int64)


class Pattern(Enum):
    """The set of keys that a mask lets each query see."""

    ALL = auto()
    CAUSAL = auto()


class _UnknownError(Exception):
    """Raised when an element's value cannot be worked out."""


class Formulas(TorchDispatchMode):
    """Gives a formula to each fake tensor that is made under it, where it can."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, Formula]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, ops.name_of(func).removesuffix("_")
        result = func(*args, **kwargs)
        named = aot.by_name(func, args, kwargs)
        given = {key: self._described(value) for key, value in named.items()}
        for written in aot.written_arguments(func, named):
            stale = storage_id(written)
            self._known = {k: v for k, v in self._known.items() if storage_id(v[0]) != stale}
        if name in _RULES and isinstance(result, torch.Tensor) and "out" not in named:
            out = _Operand(result, None)
            self._known[id(result)] = result, lambda at: _stored(_RULES[name](at, out, given), out)
        return result

    def pattern(self, mask: torch.Tensor, queries: Any, keys: Any) -> Pattern | None:
        """Returns the pattern that a mask is proved to have. This may add a guard on its sizes."""
        operand = self._described(mask)
        batch = sympy.symbols(f"batch:{mask.dim()}", integer=True, nonnegative=True)[2:]
        near, gap = sympy.symbols("near gap", integer=True, nonnegative=True)

        def sees(query: Any, key: Any, expected: bool, length: Any) -> bool:
            seen = _is_seen(operand.broadcast((*batch, query, key)), mask.dtype)
            return _holds(seen if expected else ~seen, (near, gap), length)

        try:
            if not sees(near + gap, near, True, queries):
                return None
            if sees(near, near + gap + 1, False, keys):
                return Pattern.CAUSAL
            return Pattern.ALL if sees(near, near + gap + 1, True, keys) else None
        except (_UnknownError, TypeError):  # sympy's, if it meets a NaN
            return None

    def _described(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _Operand(value, self._known.get(id(value), (None, None))[1])
        if isinstance(value, (list, tuple)):
            return [self._described(each) for each in value]
        return value.node.expr if isinstance(value, aot.SYMBOLIC) else value


class _Operand:
    """A tensor's shape and formula, as they were when an op read it."""

    def __init__(self, tensor: torch.Tensor, formula: Formula | None) -> None:
        self.shape = [sympy.sympify(aot.expression(size)) for size in tensor.shape]
        self.dtype, self._formula = tensor.dtype, formula

    def __call__(self, at: Index) -> Any:
        if self._formula is None:
            raise _UnknownError
        return self._formula(at)

    def broadcast(self, at: Index) -> Any:
        own = at[len(at) - len(self.shape) :]
        return self([sympy.S.Zero if n == 1 else i for n, i in zip(self.shape, own, strict=True)])


def _is_seen(value: Any, dtype: torch.dtype) -> Boolean:
    """Returns the condition that a key is visible. A float mask must add 0, or zero the key's weight."""
    if dtype is torch.bool:
        return value
    if isinstance(value, sympy.Piecewise):
        (first, condition), *others = value.args
        rest = _is_seen(sympy.Piecewise(*others), dtype)
        return (condition & _is_seen(first, dtype)) | (~condition & rest)
    if value.is_zero or (value.is_Number and value <= max(_MASKED, torch.finfo(dtype).min)):
        return sympy.true if value.is_zero else sympy.false
    raise _UnknownError


def _holds(condition: Boolean, indices: Sequence[sympy.Symbol], length: Any) -> bool:
    """Returns whether a condition is true for all indices that add up to less than `length`."""
    relations = condition.atoms(Relational)
    return condition.xreplace({r: _decided(r, indices, length) for r in relations}) is sympy.true


def _decided(relation: Relational, indices: Sequence[sympy.Symbol], length: Any) -> Any:
    """Returns the truth of a linear inequality, such as a window's, if all corners agree on it."""
    difference = (relation.lhs - relation.rhs).expand()
    start = difference.xreplace(dict.fromkeys(indices, sympy.S.Zero))
    slopes = [difference.diff(index) for index in indices]
    compare = _COMPARISONS.get(relation.rel_op)
    if compare is None or not all(each.is_Integer for each in (start, *slopes)):
        return relation
    truth = compare(int(start), 0)
    ends = (int(start) + int(slope) * (length - 1) for slope in slopes)
    return sympy.sympify(truth) if all(bool(compare(end, 0)) == truth for end in ends) else relation


_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def _stored(value: Any, out: _Operand) -> Any:
    """Converts a value to the dtype of the tensor that holds it."""
    value = sympy.sympify(value)
    if out.dtype is torch.bool:
        return value if _is_condition(value) else _compare(sympy.Ne, value, 0)
    value = sympy.piecewise_fold(_number(value))
    if isinstance(value, sympy.Piecewise):
        return sympy.Piecewise(*((_stored(each, out), when) for each, when in value.args))
    if value.is_Number:
        plain = int(value) if value.is_Integer else float(value)
        with aot.outside_tracing():
            number = torch.tensor(plain, dtype=torch.float64).to(out.dtype).item()
        return sympy.sympify(int(number) if float(number).is_integer() else number)
    if out.dtype not in _EXACT or not value.is_integer:
        raise _UnknownError
    return value


def _is_condition(value: Any) -> bool:
    return isinstance(value, Boolean) and not isinstance(value, sympy.Symbol)


def _number(value: Any) -> Any:
    value = sympy.sympify(value)
    return sympy.Piecewise((1, value), (0, True)) if _is_condition(value) else value


def _compare(relation: Any, left: Any, right: Any) -> Boolean:
    """Builds a comparison with all terms on one side, where equal ones cancel."""
    difference = sympy.piecewise_fold(_number(left) - _number(right))
    if not isinstance(difference, sympy.Piecewise):
        return relation(difference.expand(), 0)
    (first, condition), *others = difference.args
    rest = _compare(relation, sympy.Piecewise(*others), 0)
    return (condition & _compare(relation, first, 0)) | (~condition & rest)


def _at(value: Any, at: Index) -> Any:
    return value.broadcast(at) if isinstance(value, _Operand) else value


def _choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return sympy.Piecewise((_number(chosen), condition), (_number(otherwise), True))


def _moved(at: Index, dim: int, position: Any) -> Index:
    moved = list(at)
    moved[dim] = position
    return moved


Rule: TypeAlias = Callable[[Index, _Operand, dict[str, Any]], Any]
"""Gives an element of an op's result, from its index, that result and the op's arguments by name."""


def _elementwise(function: Callable[..., Any], *names: str) -> Rule:
    return lambda at, out, given: function(*(_at(given.get(name, 1), at) for name in names))


def _logical(function: Callable[..., Any], *names: str) -> Rule:
    def on_conditions(*values: Any) -> Any:
        if not all(_is_condition(sympy.sympify(value)) for value in values):
            raise _UnknownError
        return function(*values)

    return _elementwise(on_conditions, *names)


def _arithmetic(function: Callable[..., Any]) -> Rule:
    return _elementwise(lambda *values: function(*map(_number, values)), "self", "other", "alpha")


def _comparison(relation: Any) -> Rule:
    return _elementwise(lambda left, right: _compare(relation, left, right), "self", "other")


def _arange(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    return given.get("start", 0) + at[0] * given.get("step", 1)


def _reshape(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    """Follows a reshape that only adds or drops dimensions of size one."""
    source = given["self"]
    if "dtype" in given or [n for n in source.shape if n != 1] != [n for n in out.shape if n != 1]:
        raise _UnknownError
    kept = (index for index, size in zip(at, out.shape, strict=True) if size != 1)
    return source([sympy.S.Zero if size == 1 else next(kept) for size in source.shape])


def _permute(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    order = given.get("dims") or list(range(len(at)))
    if "dims" not in given and len(at) > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    places = [dim % len(at) for dim in order]
    return given["self"]([at[places.index(dim)] for dim in range(len(at))])


def _from_the_start(position: Any, size: Any) -> Any:
    position = sympy.sympify(position or 0)
    if position.is_nonnegative:
        return position
    if position.is_negative and (size + position).is_nonnegative:
        return size + position
    raise _UnknownError


def _slice(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    source, dim = given["self"], given["dim"]
    start = _from_the_start(given["start"], source.shape[dim])
    return source(_moved(at, dim, start + at[dim] * given["step"]))


def _select(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    source = given["self"]
    dim = given["dim"] % len(source.shape)
    return source([*at[:dim], _from_the_start(given["index"], source.shape[dim]), *at[dim:]])


def _index(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    """Follows advanced indexing, if every dimension is indexed by a tensor of positions."""
    source, indices = given["self"], given["indices"]
    if len(indices) != len(source.shape) or not all(i and i.dtype in _EXACT[1:] for i in indices):
        raise _UnknownError
    pairs = zip(indices, source.shape, strict=True)
    return source([_from_the_start(index.broadcast(at), size) for index, size in pairs])


def _cat(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    """Follows a `cat` of two parts, if the first is one element that extends the second's formula."""
    parts, dim = given["tensors"], given["dim"]
    is_pair = len(parts) == 2 and all(len(part.shape) == len(at) for part in parts)
    if not is_pair or parts[0].shape[dim] != 1:
        raise _UnknownError
    first, second = parts
    if first(_moved(at, dim, sympy.S.Zero)) != second(_moved(at, dim, sympy.S.NegativeOne)):
        raise _UnknownError
    return second(_moved(at, dim, at[dim] - 1))


def _cumsum(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
    """Follows a cumulative sum whose terms are all equal."""
    position = sympy.Dummy(integer=True, nonnegative=True)
    term = _number(given["self"](_moved(at, given["dim"], position)))
    if position in term.free_symbols:
        raise _UnknownError
    return term * (at[given["dim"]] + 1)


def _triangle(relation: Any) -> Rule:
    def rule(at: Index, out: _Operand, given: dict[str, Any]) -> Any:
        is_kept = _compare(relation, at[-1] - at[-2], given["diagonal"])
        return _choose(is_kept, given["self"](at), 0)

    return rule


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "arange": _arange,
        "ones ones_like new_ones": lambda at, out, given: 1,
        "zeros zeros_like new_zeros zero": lambda at, out, given: 0,
        "full full_like new_full": _elementwise(lambda value: value, "fill_value"),
        "fill": _elementwise(lambda value: value, "value"),
        "scalar_tensor": _elementwise(lambda value: value, "s"),
        "alias detach clone expand _to_copy": _elementwise(lambda value: value, "self"),
        "view _unsafe_view squeeze unsqueeze": _reshape,
        "permute t transpose": _permute,
        "slice": _slice,
        "select": _select,
        "index": _index,
        "cat": _cat,
        "cumsum": _cumsum,
        "tril": _triangle(sympy.Le),
        "triu": _triangle(sympy.Ge),
        "add": _arithmetic(lambda left, right, alpha: left + alpha * right),
        "sub": _arithmetic(lambda left, right, alpha: left - alpha * right),
        "rsub": _arithmetic(lambda left, right, alpha: right - alpha * left),
        "mul": _arithmetic(lambda left, right, alpha: left * right),
        "eq": _comparison(sympy.Eq),
        "ne": _comparison(sympy.Ne),
        "lt": _comparison(sympy.Lt),
        "le": _comparison(sympy.Le),
        "gt": _comparison(sympy.Gt),
        "ge": _comparison(sympy.Ge),
        "bitwise_and logical_and": _logical(sympy.And, "self", "other"),
        "bitwise_or logical_or": _logical(sympy.Or, "self", "other"),
        "bitwise_not logical_not": _logical(sympy.Not, "self"),
        "where": _elementwise(_choose, "condition", "self", "other"),
        "masked_fill": _elementwise(_choose, "mask", "value", "self"),
    }.items()
    for name in names.split()
}
