"""Has compiled code call wrapped code that cannot be traced, through an operator for each pass.

The forward's tape waits in a table, for as long as a small tensor lives that the graph hands to the
backward. The compiler knows nothing of the tape, so the backward also takes the op's inputs and
outputs, which keeps their memory from being reused. If it is given others than the tape saw, or
finds no tape, it runs the forward again.
"""

import functools
import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import autograd, dynamic, graphs, pytree
from opsreg.lowering import packing, validation
from opsreg.lowering.autograd import Kept, KernelCall
from opsreg.lowering.wrapping.shield import ShieldedCall
from opsreg.lowering.wrapping.tape import leaves_of
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import ENTRIES, Entry, Kernel

_CALL = "SymInt[] sizes, str text, str route, Tensor? seed"
_TAGS = (torch.Tag.cudagraph_unsafe,)

_library = torch.library.Library("opsreg_private", "FRAGMENT")
_tapes: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class _Route(NamedTuple):
    """What the operators need beside the op's arguments. It travels as JSON."""

    op: str
    kernel: str
    needs_grad: Sequence[str]
    is_written: Sequence[bool]
    """For each tensor."""
    orders: Sequence[Sequence[int]]
    """Each output's axes, from the outermost in memory."""


@functools.cache
def _read(route: str) -> _Route:
    return _Route(*json.loads(route))


class OpaqueCall(KernelCall):
    """Only for tracing."""

    def __init__(self, entry: Entry, kernel: Kernel, needs_grad: tuple[str, ...]) -> None:
        super().__init__(entry, kernel, needs_grad, traced=True)
        self._is_torchs = False

    def forward(self, arguments: Arguments) -> tuple[Any, ...]:
        entry = self.entry
        with _torch.unrecorded(), dynamic.dropping_symbols():
            leaves, layout = pytree.tree_flatten(
                validation.fake_outputs(entry, validation.stand_ins(arguments))
            )
        due = graphs.tensors_in(leaves)
        is_written = [*map(entry.writes, tensors_among(arguments))]
        route = _Route(
            entry.name, self.kernel.name, self.needs_grad, is_written, [*map(_order, due)]
        )
        tensors, sizes, text = packing.pack(arguments)
        seed = torch.randint(2**62, (), device="cpu") if _is_random(entry, arguments) else None
        call = sizes, text, json.dumps(route)

        pairs = list(zip(tensors, is_written, strict=True))
        read, written = [x for x, w in pairs if not w], [x for x, w in pairs if w]
        operator = _forward_operator(len(due), bool(entry.mutates))
        shapes = _shapes(due, [tensors, sizes])
        handle, *outputs = validation.as_tuple(operator(read, written, *shapes, *call, seed))
        made = iter(outputs)
        results = pytree.tree_unflatten([None if x is None else next(made) for x in leaves], layout)
        return *results, [handle, seed, *tensors, *outputs], call, len(tensors)

    def keep(self, arguments: Arguments, saved: tuple[Any, ...]) -> Kept:
        tensors, call, count = saved
        kept = {str(n): x for n, x in enumerate(tensors) if x is not None}
        return kept, {"call": call, "inputs": count, "all": len(tensors)}

    def backward(self, grad_outputs: tuple[Any, ...], kept: dict[str, Any]) -> Any:
        handle, seed, *rest = (kept.get(str(n)) for n in range(kept["all"]))
        tensors, outputs = rest[: kept["inputs"]], rest[kept["inputs"] :]
        grads = graphs.tensors_in(grad_outputs)
        operator = torch.ops.opsreg_private.opaque_backward
        return operator(handle, tensors, outputs, grads, *kept["call"], seed)


def _order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=lambda n: -(_torch.example_size(x.stride(n)) or 2**62))


def _shapes(outputs: list[Tensor], given: Any) -> tuple[list[Any], str]:
    """Their sizes and dtypes, packed. A name stands for each size that depends on data."""
    shapes = [[str(n) if dynamic.is_new(n, given) else n for n in x.shape] for x in outputs]
    unknown = [*dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))]
    shapes = [[str(unknown.index(n)) if isinstance(n, str) else n for n in own] for own in shapes]
    return packing.pack({"shapes": shapes, "dtypes": [x.dtype for x in outputs]})[1:]


def _is_random(entry: Entry, arguments: Arguments) -> bool:
    tags = set[Any]()

    class Noting(graphs.TorchDispatchMode):
        def __torch_dispatch__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            tags.update(() if "attention" in f.name() else f.tags)  # Those have it at any rate.
            return f(*args, **(kwargs or {}))

    if entry.dropout and arguments[entry.dropout]:
        return True
    try:
        with dynamic.symbolic_sizes(_sizes(arguments)), torch.no_grad(), Noting():
            entry.call(entry.reference, validation.stand_ins(arguments))
    except RuntimeError:  # It cannot be told.
        return True
    return torch.Tag.nondeterministic_seeded in tags


def _sizes(arguments: Arguments) -> list[Any]:
    return [n for x in arguments.values() for n in (x.shape if torch.is_tensor(x) else [x])]


@functools.cache
def _forward_operator(outputs: int, mutates: bool) -> Any:
    """Torch cannot functionalise an operator that both writes and gives a list."""
    name = f"opaque_{outputs}{'_in_place' * mutates}"
    tensors = f"Tensor[] read, Tensor{'(a!)' * mutates}[] written"
    returns = ", ".join(["Tensor"] * (outputs + 1))
    _library.define(
        f"{name}({tensors}, SymInt[] dims, str shapes, {_CALL}) -> ({returns})", tags=_TAGS
    )
    _register(name, _forward, _fake_forward)
    return getattr(torch.ops.opsreg_private, name).default


def _register(name: str, real: Any, fake: Any) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"opsreg_private::{name}", fake, lib=_library)


def _fake_forward(read: Any, written: Any, dims: Any, shapes: str, *call: Any) -> Any:
    first, due, orders = (
        [*read, *written][0],
        packing.unpack([], dims, shapes),
        _read(call[2]).orders,
    )
    unknown = functools.cache(lambda name: dynamic.dynamic_size())
    outputs = [
        _empty([unknown(n) if isinstance(n, str) else n for n in shape], order, dtype, first.device)
        for shape, dtype, order in zip(due["shapes"], due["dtypes"], orders, strict=True)
    ]
    handle = first.new_empty(1, dtype=torch.uint8)
    return (handle, *outputs) if outputs else handle


def _forward(read: Any, written: Any, dims: Any, shapes: str, *call: Any) -> Any:
    route, parts = _read(call[2]), (iter(read), iter(written))
    tensors = [next(parts[own]) for own in route.is_written]
    results, tape, saved = _eager(*call[1:3]).run(tensors, *call)
    outputs = _apart(graphs.tensors_in(results), route.orders, tensors)
    handle = tensors[0].new_empty(1, dtype=torch.uint8)
    if tape is not None:
        seen = [x.detach() for x in (*tensors, *outputs)]
        _tapes[handle.untyped_storage()] = _given(results), tape, saved, seen
    return (handle, *outputs) if outputs else handle


def _backward(handle: Tensor, tensors: Any, outputs: Any, grads: Any, *call: Any) -> list[Tensor]:
    eager = _eager(*call[1:3])
    given, tape, saved, seen = _tapes.pop(handle.untyped_storage(), (None, None, None, []))
    if [x.data_ptr() for x in seen] != [x.data_ptr() for x in (*tensors, *outputs)]:
        results, tape, saved = eager.run(tensors, *call)
        given = _given(results)
    passed = iter(grads)
    with autograd.afresh(recording=False):
        found = eager.gradients(tape, [next(passed) if one else None for one in given], saved)
    return _apart(found, [range(x.ndim) for x in found], [*tensors, *outputs, *grads])


def _fake_backward(handle: Tensor, tensors: Any, outputs: Any, grads: Any, *call: Any) -> Any:
    arguments = packing.unpack(tensors, *call[:2])
    return [arguments[key].new_empty(arguments[key].shape) for key in _read(call[2]).needs_grad]


class _EagerCall(ShieldedCall):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args, traced=False)
        self._checked = set[Any]()

    def run(self, tensors: list[Tensor], sizes: Any, text: str, _: str, seed: Any) -> Any:
        """Compiled code trusts the fake, so the first results of each dtype are held to it."""
        with autograd.afresh(recording=False), _seeded(seed, tensors[0].device):
            arguments = packing.unpack([x.detach() for x in tensors], sizes, text)
            for key in self.needs_grad:
                arguments[key].requires_grad_()
            *outputs, tape, saved = self.forward(arguments)
        if (dtypes := tuple(x.dtype for x in tensors)) not in self._checked:
            results = validation.as_result(self.entry, tuple(outputs))
            validation.check_results(self.entry, arguments, self.kernel, results)
            self._checked.add(dtypes)
        return outputs, tape, saved


def _eager(text: str, route: str) -> _EagerCall:
    own = _read(route)
    entry = ENTRIES[own.op]
    if (call := entry.prepared.get((text, route))) is None:
        kernel = next(k for k in entry.kernels if k.name == own.kernel)
        call = entry.prepared[text, route] = _EagerCall(entry, kernel, tuple(own.needs_grad))
    return call


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Makes the operator a function of its arguments, which the compiler may merge or repeat."""
    if seed is None:
        yield
        return
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus):
            generator.manual_seed(int(seed))
        yield


def _given(results: Any) -> list[bool]:
    return [x is not None for x in leaves_of(results)]


def _apart(made: Sequence[Tensor], orders: Any, given: list[Tensor]) -> list[Tensor]:
    """Each as the fake has it: dense, in its order of axes, and in memory of its own."""
    taken, results = {*map(graphs.storage, given)}, []
    for x, order in zip(made, orders, strict=True):
        is_dense = not x.storage_offset() and x.permute([*order]).is_contiguous()
        if graphs.storage(x) in taken or not is_dense:
            x = _empty(x.shape, order, x.dtype, x.device).copy_(x)
        taken.add(graphs.storage(x))
        results.append(x.detach())
    return results


def _empty(shape: Any, order: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(shape, [*order], dtype=dtype, device=device)


_library.define(
    "opaque_backward(Tensor handle, Tensor[] tensors, Tensor[] outputs, Tensor[] grads, "
    f"{_CALL}) -> Tensor[]",
    tags=_TAGS,
)
_register("opaque_backward", _backward, _fake_backward)
