"""Small polynomials of each structure, for the conformance suite."""

from collections.abc import Iterator
from typing import Any

from opsreg.polynomials import Factor, Path, Polynomial

_DOT = 1.0, 0.0, 0.0, 1.0


def _text(inputs: Any, outputs: Any, *paths: tuple[str, tuple[int, ...], Any]) -> str:
    """A path is its einsum, its segments and its coefficients. `1u` is operand 1 along u."""
    made = []
    for einsum, segments, values in paths:
        operands, _, letters = einsum.partition("+")
        pairs = zip(operands.split(), segments, strict=True)
        *factors, output = (Factor(int(x[0]), segment, x[1:]) for x, segment in pairs)
        made.append(Path(tuple(factors), output, letters, values if letters else (values,)))
    return Polynomial(inputs, outputs, tuple(made)).text


def _convolution(u: int) -> str:
    return _text(
        (((u,), (u,), (u,)), ((u,), (2, u)), ((), (2,))),
        (((u,), (2, u)),),
        ("0u 1u 2 3u", (0, 0, 0, 0), 0.5),
        ("0u 1iu 2j 3u+ij", (1, 1, 1, 0), _DOT),
        ("0u 1u 2j 3ku+jk", (2, 0, 1, 1), (0.0, -0.7, 0.7, 0.0)),
    )


def _linear(u: int, v: int) -> str:
    return _text(
        (((u, v), (u, 3)), ((2, u), (1, u))),
        (((2, v), (1, 3)),),
        ("0uv 1iu 2iv", (0, 0, 0), u**-0.5),
        ("0uv 1iu 2iv", (1, 1, 1), u**-0.5),
    )


def _connected(u: int, v: int, w: int) -> str:
    shapes = ((u, v, w),), ((2, u),), ((2, v),)
    return _text(shapes, (((w,),),), ("0uvw 1iu 2jv 3w+ij", (0, 0, 0, 0), _DOT))


_POWERS = _text(
    (((5,), (5,)), ((),), ((2,),)),
    (((5,), (4,)), ((),)),
    ("0u 0u 0u 3u", (0, 0, 1, 0), 0.3),
    ("3u", (0,), 2.0),
    ("0u 0u 1 4", (0, 1, 0, 0), -1.5),
)


def samples(make: Any) -> Iterator[Any]:
    def ids(rows: int, count: int) -> Any:
        return make.randint(0, rows, (count,))

    edges = [make(13, 18), make(7, 18), make(13, 3)]
    yield edges, _convolution(6), "e,0,e->1", [ids(7, 13), ids(4, 13).int()], [5]
    yield [make(3, 9 * 23), make(11, 27)], _linear(9, 20), "0,e->e", [ids(2, 11)], []
    yield [make(1, 9 * 3 * 10), make(5, 18), make(5, 6)], _connected(9, 3, 10), "s,e,e->e", [], []
    yield [make(7, 10), make(1, 1), make(7, 2)], _POWERS, "e,s,e->e,s", [], []
    yield [make(0, 18), make(2, 18), make(0, 3)], _convolution(6), "e,0,e->0", [ids(2, 0)], [2]
