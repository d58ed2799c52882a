"""What each tensor is a formula of. Equal formulas, however they are spelt, are one `Term`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import graphs

COMMUTATIVE = ("aten::add", "aten::mul", "aten::maximum", "aten::minimum")
CAST, PERMUTE, RESHAPE = "cast", "permute", "reshape"
_RESHAPES = ("aten::view", "aten::_unsafe_view", "aten::squeeze", "aten::unsqueeze")
_DROPOUT = "aten::native_dropout"


@dataclass(frozen=True, eq=False)
class Term:
    """Without operands or an `op`, it is a tensor of which nothing is known."""

    op: str
    operands: tuple["Term", ...]
    constants: tuple[Any, ...]
    shape: tuple[Any, ...]
    dtype: torch.dtype
    tracked: bool
    """Whether autograd was on. The same values have other gradients where it was not."""


class Terms(graphs.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        self._interned: dict[Any, Term] = {}
        self._of: dict[int, Term] = {}
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)  # Keeps each id in use.
        self._draws: Counter[Term] = Counter()

    def of(self, x: Tensor) -> Term:
        if id(x) not in self._of:
            self.set_apart(x)
        return self._of[id(x)]

    def set_apart(self, x: Tensor) -> None:
        self._set(x, _unknown(x))

    def forget(self, written: Tensor) -> None:
        self.writes += 1
        for alias in self._by_storage[graphs.storage(written)]:
            self._of[id(alias)] = _unknown(alias)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Within a block, the nth dropout of a tensor is taken to be the same as in any other."""
        self._draws.clear()
        with graphs.uncached_casts(), _OneDropout(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        for target in graphs.written(func, args, kwargs):
            self.forget(target)
        if _is_pure(func) and not graphs.written(func, args, kwargs):
            given = graphs.named_arguments(func, args, kwargs)
            for index, out in enumerate(_torch.pytree.tree_leaves(result)):
                if isinstance(out, Tensor):
                    self._set(out, self._term(graphs.bare_name(func), given, index, out))
        return result

    def _set(self, x: Tensor, term: Term) -> None:
        self._of[id(x)] = term
        self._by_storage[graphs.storage(x)].append(x)

    def _term(self, name: str, given: dict[str, Any], index: int, out: Tensor) -> Term:
        tensors = [x for x in _torch.pytree.tree_leaves(given) if isinstance(x, Tensor)]
        like = Term("", (), (), plain(out.shape), out.dtype, torch.is_grad_enabled())

        def make(op: str, *operands: Term, constants: tuple[Any, ...] = ()) -> Term:
            return self._make(op, operands, constants, like)

        a = _torch.pytree.tree_map_only(Tensor, self.of, {k: plain(x) for k, x in given.items()})
        stays = tensors and tensors[0].device == out.device
        if stays and (term := _respelled(name, a, index, like, make)) is not None:
            return term
        if "dim" in a and tensors and a["dim"] is not None and name != "aten::stack":
            a["dim"] = _torch.pytree.tree_map(lambda dim: _from_end(dim, tensors[0].ndim), a["dim"])
        leaves = [(key, x) for key, value in a.items() for x in _torch.pytree.tree_leaves(value)]
        operands = [x for _, x in leaves if isinstance(x, Term)]
        constants: list[Any] = [(key, Term if isinstance(x, Term) else x) for key, x in leaves]
        if name == _DROPOUT:
            self._draws[operands[0]] += index == 0
            constants.append(("draw", self._draws[operands[0]]))
        return make(name, *operands, constants=(*constants, ("output", index)))

    def _make(
        self, op: str, operands: tuple[Term, ...], constants: tuple[Any, ...], like: Term
    ) -> Term:
        x = operands[0] if operands else like
        if op == CAST and x.op == PERMUTE and x.tracked == like.tracked:
            inner = self._make(CAST, x.operands, (), replace(like, shape=x.operands[0].shape))
            return self._make(PERMUTE, (inner,), x.constants, like)
        if op in (PERMUTE, RESHAPE) and x.op == op and x.tracked == like.tracked:
            return self._make(op, x.operands, tuple(x.constants[dim] for dim in constants), like)
        moves = op == PERMUTE and constants != tuple(sorted(constants))
        if (
            op in (CAST, PERMUTE, RESHAPE)
            and not moves
            and (x.shape, x.dtype) == (like.shape, like.dtype)
        ):
            return x
        form_of = like.shape, like.dtype, like.tracked
        ids = [id(operand) for operand in operands]
        key = op, tuple(sorted(ids) if op in COMMUTATIVE else ids), constants, form_of
        return self._interned.setdefault(key, Term(op, operands, constants, *form_of))


def _respelled(
    name: str, a: dict[str, Any], index: int, like: Term, make: Callable[..., Term]
) -> Term | None:
    """The one spelling of what ATen has several for."""
    x: Any = a.get("self", a.get("input"))
    both = isinstance(a.get("other"), Term) and a.get("alpha", 1) == 1
    if name in ("aten::clone", "aten::alias", "aten::_to_copy"):
        return make(CAST, x)
    if name == "aten::cat" and len(a["tensors"]) == 1:
        return make(CAST, a["tensors"][0])
    if name in _RESHAPES and x.dtype == like.dtype:
        return make(RESHAPE, x)
    if name in ("aten::t", "aten::transpose", "aten::permute") and x.shape:
        order = list(a.get("dims", range(len(x.shape))))
        if name != "aten::permute":
            i, j = a.get("dim0", 0), a.get("dim1", -1)
            order[i], order[j] = order[j], order[i]
        return make(PERMUTE, x, constants=tuple(dim % len(order) for dim in order))
    if name in ("aten::split", "aten::split_with_sizes", "aten::slice") and a.get("step", 1) == 1:
        sizes = a.get("split_sizes") or [a.get("split_size")] * index
        before = [a["start"] or 0] if name == "aten::slice" else sizes[:index]
        if all(isinstance(size, int) and size >= 0 for size in before):
            place = ("dim", _from_end(a["dim"], len(x.shape))), ("start", sum(before))
            return make(RESHAPE, x) if x.shape == like.shape else make("slice", x, constants=place)
    if name == "aten::pow" and a["exponent"] == 2 and x.dtype == like.dtype:
        return make("aten::mul", x, x)
    if name == "aten::sigmoid":
        return make(name, x)
    if name == "aten::silu":
        return make("aten::mul", x, make("aten::sigmoid", x))
    if name in COMMUTATIVE and both and isinstance(x, Term):
        return make(name, x, a["other"])
    if name == "aten::mm":
        return make(name, x, a["mat2"])
    if name == "aten::addmm" and a["alpha"] == a["beta"] == 1:
        return make("aten::add", make("aten::mm", a["mat1"], a["mat2"]), x)
    if name == "aten::native_layer_norm" and index == 0:
        options = ("axes", len(a["normalized_shape"])), ("eps", a["eps"])
        y = make("layer_norm", x, constants=options)
        y = y if a["weight"] is None else make("aten::mul", y, a["weight"])
        return y if a["bias"] is None else make("aten::add", y, a["bias"])
    return None


class _OneDropout(torch.overrides.TorchFunctionMode):
    """On the CPU, dropout is otherwise several operations in place."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("input", "p", "training"), args, strict=False), **kwargs or {})
        is_dropout = func is torch.nn.functional.dropout and not given["inplace"]
        if is_dropout and given["training"] and 0 < given["p"] < 1:
            return torch.native_dropout(given["input"], given["p"], True)[0]
        return func(*args, **kwargs or {})


def _is_pure(function: Any) -> bool:
    """Whether its result follows from its arguments' values."""
    name = graphs.bare_name(function)
    random = torch.Tag.nondeterministic_seeded in function.tags and name != _DROPOUT
    by_layout = "empty" in name or "strided" in name
    return name.startswith("aten::") and not (random or by_layout)


def _unknown(x: Tensor) -> Term:
    return Term("", (), (), plain(x.shape), x.dtype, torch.is_grad_enabled())


def _from_end(dim: int, rank: int) -> int:
    return dim - rank if dim >= 0 else dim


def plain(x: Any) -> Any:
    """With a symbolic number as its expression, which can be hashed and adds no guard."""
    if isinstance(x, list | tuple):
        return tuple(map(plain, x))
    if isinstance(x, torch.SymFloat) and _torch.example_value(x) is not None:
        return float(
            _torch.example_value(x)
        )  # An op takes no symbolic float, so a rewrite fixes it.
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        expression = graphs.cancelled(_torch.expression(x))
        return int(expression) if expression.is_Integer else expression
    return x
