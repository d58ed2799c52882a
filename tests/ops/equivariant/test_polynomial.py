import contextlib
import itertools
import linecache
import math
import random
import re

import pytest
import torch
from expecttest import assert_expected_inline

import opsreg
from opsreg.kernels.equivariant import groups
from opsreg.ops import segmented_polynomial
from opsreg.ops.equivariant.examples import samples
from opsreg.polynomials import Factor, Indexing, Path, Polynomial
from opsreg.testing import Maker, simulation


def drawn(seed, device):
    """Arguments with any structure: powers, constants, broadcasts, matrices and shared indices."""
    draw = random.Random(seed)
    has_matrices = seed % 2
    extents = {"u": draw.choice([9, 17, 40] if has_matrices else [1, 3, 8, 70]), "i": 2}
    extents |= {"v": draw.choice([1, 3]), "w": draw.choice([8, 11] if has_matrices else [1, 4])}
    kinds = ["", "u", "iu", "ui", "v", "w", "iw", "uv", "uw"]
    operands = [draw.choices(kinds, k=draw.randint(1, 3)) for _ in range(5)]
    count = draw.choice([1, 5, 70 if has_matrices else 11])
    rows = [draw.choice(["e", "e", "s", 0, 1]) for _ in operands]

    def factor(among):
        segment = draw.randrange(len(operands[operand := draw.choice(among)]))
        return Factor(operand, segment, operands[operand][segment])

    paths = []
    for _ in range(draw.randint(1, 3)):
        factors, output = [factor([0, 1, 2]) for _ in range(draw.randint(0, 3))], factor([3, 4])
        has_i = any("i" in x.subscripts for x in (*factors, output)) and draw.random() < 0.5
        values = tuple(draw.choice([0.0, 1.0, draw.gauss(0, 1)]) for _ in range(1 + has_i))
        paths.append(Path(tuple(factors), output, "i" * has_i, values))
    if has_matrices:
        own = draw.choice(["uw", "wu", "uvw"]), "u", "v" * draw.randint(0, 1), "w"
        own = own if "v" in own[0] and own[2] else (own[0].replace("v", ""), "u", "", "w")
        factors = [Factor(n, len(operands[n]), x) for n, x in enumerate(own)]
        for n, letters in enumerate(own):
            operands[n].append(letters)
        paths.append(Path(tuple(factors[:3]), factors[3], "", (0.5,)))
        rows[:4] = draw.choice(["s", 0]), draw.choice(["e", 1]), "e", draw.choice(["e", 1])
    used = sorted({row for row in rows if isinstance(row, int)})
    rows = [used.index(row) if row in used else row for row in rows]
    shapes = [tuple(tuple(map(extents.get, x)) for x in own) for own in operands]
    polynomial = Polynomial(tuple(shapes[:3]), tuple(shapes[3:]), tuple(paths))
    heights = [{"e": count, "s": 1}.get(row, draw.randint(3, 4)) for row in rows]
    make = Maker(torch.float64, device, seed)
    inputs = [make(*shape) for shape in zip(heights[:3], polynomial.sizes, strict=False)]
    indices = [make.randint(0, draw.choice([1, 3]), (count,)) for _ in used]
    scattered = [n for n, row in zip(heights[3:], rows[3:], strict=True) if isinstance(row, int)]
    return inputs, polynomial.text, Indexing.spelt(rows[:3], rows[3:]), indices, scattered


def by_loops(inputs, text, indexing, indices, rows):
    """The definition, one number at a time."""
    polynomial, own = Polynomial.from_text(text), Indexing.of(indexing, 3, 2).operands
    counts = [len(x) for x, row in zip(inputs, own, strict=False) if row == "e"]
    count, heights = [*map(len, indices), *counts, 1][0], iter(rows)
    values = [x.tolist() for x in inputs]
    for row, size in zip(own[3:], polynomial.sizes[3:], strict=True):
        values.append([[0.0] * size for _ in range({"e": count, "s": 1}.get(row) or next(heights))])

    def flat(letters, extents, at):
        return sum(
            at[x] * math.prod(map(extents.get, letters[n + 1 :])) for n, x in enumerate(letters)
        )

    for e, path in itertools.product(range(count), polynomial.paths):
        extents = polynomial.extents(path)
        line = [
            x[e if r == "e" else 0 if r == "s" else indices[r][e]]
            for x, r in zip(values, own, strict=True)
        ]
        for place in itertools.product(*map(range, extents.values())):
            at = dict(zip(extents, place, strict=True))
            *reads, write = (
                polynomial.offsets[x.operand][x.segment] + flat(x.subscripts, extents, at)
                for x in (*path.inputs, path.output)
            )
            product = math.prod(line[x.operand][n] for x, n in zip(path.inputs, reads, strict=True))
            line[path.output.operand][write] += (
                path.coefficients[flat(path.subscripts, extents, at)] * product
            )
    return [torch.tensor(x, dtype=torch.float64) for x in values[3:]]


def to_second_order(inputs, *rest):
    leaves, results = [x.clone().requires_grad_() for x in inputs], []
    ends = segmented_polynomial(leaves, *rest)
    for order in range(2):
        results += ends
        noise = [
            torch.arange(x.numel(), device=x.device).view(x.shape).to(x).add(order).sin()
            for x in ends
        ]
        loss = sum((x * n).sum() for x, n in zip(ends, noise, strict=True)) + 0 * leaves[0].sum()
        ends = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    return [x.detach() for x in (*results, *ends)]


@pytest.fixture
def launching(device):
    """Each call takes the route that it would on a GPU."""

    @contextlib.contextmanager
    def block():
        with simulation.recorded() if device == "cuda" else simulation.interpreted() as launches:
            yield launches
        assert launches

    return block


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_is_the_definition(seed):
    arguments = drawn(seed, "cpu")
    torch.testing.assert_close(segmented_polynomial(*arguments), by_loops(*arguments))


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 120))]
)
def test_kernels_serve_any_polynomial_to_second_order(seed, device, launching, deterministic):
    arguments = drawn(seed, device)
    with opsreg.pin("reference"):
        expected = to_second_order(*arguments)
    deterministic(seed % 3 == 0)
    with launching() as launches, simulation.poisoned_memory():
        got = to_second_order(*arguments)
    torch.testing.assert_close(got, expected, rtol=1e-11, atol=1e-10)
    assert not (seed % 3 == 0 and any(x.uses_float_atomics for x in launches))


def sample(number, device="cpu", dtype=torch.float32):
    return list(samples(Maker(dtype, device)))[number]


def names(launches):
    return [x.kernel.__name__ for x in launches if x.kernel.__name__.startswith("polynomial")]


def test_the_route_follows_the_structure():
    routes = [segmented_polynomial.explain(*sample(n), target="sm90").route for n in range(4)]
    assert routes == ["triton", "triton_blocks", "triton_blocks", "triton"]


def test_forces_spare_the_weights_gradient(device, launching):
    (weight, x), *rest = sample(1, device)
    with launching() as launches:
        [out] = segmented_polynomial([weight.requires_grad_(), x.requires_grad_()], *rest)
        [force] = torch.autograd.grad(out.sum(), x, create_graph=True)
        assert "polynomial_outer" not in names(launches)
        force.square().sum().backward()
    assert "polynomial_outer" in names(launches)


@pytest.mark.parametrize("route", ["reference", "triton"])
@pytest.mark.parametrize(("which", "value"), [(0, -1), (0, 7), (0, 2**40), (1, 5), (1, -(2**31))])
def test_an_index_out_of_range_is_named_or_gives_nan(route, which, value, device, routed):
    inputs, *rest = sample(0, device)
    rest[2][which][3] = value
    with routed(route):
        with opsreg.checked(False):
            assert all(x.isnan().any() for x in to_second_order(inputs, *rest))
            assert segmented_polynomial(inputs, *rest)[0].isnan().all()
        with (
            opsreg.checked(),
            pytest.raises(
                opsreg.ArgumentError,
                match=rf"indices\[{which}\]\[3\] is {value}, but must be 0 to the last row of",
            ),
        ):
            segmented_polynomial(inputs, *rest)


@pytest.mark.parametrize("route", ["reference", "triton"])
def test_no_row_is_read_of_an_input_that_has_none(route, device, routed):
    (w, x, y), *rest = sample(0, device)
    with routed(route), opsreg.checked(False):
        assert segmented_polynomial([w, x[:0], y], *rest)[0].isnan().all()


def test_tiles_cover_each_group_once(device, launching, monkeypatch):
    """One receiver has most of the edges, and others have none."""
    monkeypatch.setattr(groups, "_BLOCK", 16)
    (_, x, _), text, indexing, _, _ = sample(0, device, torch.float64)
    make = Maker(torch.float64, device)
    receivers = (make.randint(0, 30, (700,)) - 20).clamp(min=1)
    arguments = [make(700, 18), x, make(700, 3)], text, indexing, [receivers % 7, receivers], [12]
    with opsreg.pin("reference"):
        expected = segmented_polynomial(*arguments)
    with launching(), simulation.poisoned_memory():
        torch.testing.assert_close(segmented_polynomial(*arguments), expected)


def test_coefficients_far_apart_do_not_overflow(device, launching):
    x, y, out = (Factor(0, 0, ""), Factor(0, 1, ""), Factor(1, 0, ""))
    paths = Path((x, x), out, "", (1e-25,)), Path((y, y), out, "", (1e25,))
    text = Polynomial((((), ()),), (((),),), paths).text
    with launching():
        [got] = segmented_polynomial(
            [torch.tensor([[2.0, 3.0]], device=device)], text, "e->e", [], []
        )
    assert got.item() == pytest.approx(9e25)


def test_new_sizes_build_nothing():
    _, text, indexing, _, _ = sample(0)
    make, built = Maker(), []
    for edges, atoms in (13, 7), (1, 1), (16, 32), (5000, 3):
        indices = [*make.randint(0, atoms, (2, edges))]
        with simulation.built_for("sm90") as binaries:
            inputs = [make(edges, 18), make(atoms, 18), make(edges, 3)]
            segmented_polynomial(inputs, text, indexing, indices, [atoms])
        built.append({binary.hash for binary in binaries})
    assert built[0]
    assert all(own == built[0] for own in built)


def test_a_polynomial_past_the_kernels_limit_takes_the_reference():
    path = Path((Factor(0, 0, "i"),), Factor(1, 0, ""), "i", (1.0,) * 50_001)
    text = Polynomial((((50_001,),),), (((),),), (path,)).text
    decision = segmented_polynomial.explain(
        [torch.ones(2, 50_001)], text, "e->e", [], [], target="sm90"
    )
    assert decision.route == "reference"
    assert "over 50,000 terms" in str(decision)


def test_bad_arguments_are_named():
    (w, x, y), text, indexing, indices, rows = sample(0)
    messages = []
    for arguments in (
        ([w, x], text, indexing, indices, rows),
        ([w, x, y[:, :2]], text, indexing, indices, rows),
        ([w[:5], x, y], text, indexing, indices, rows),
        ([w, x.double(), y], text, indexing, indices, rows),
        ([w, x, y], text, "s,0,e->1", indices, rows),
        ([w, x, y], text, indexing, indices[:1], rows),
        ([w, x, y], text, indexing, indices, []),
        ([w, x, y], text, indexing, indices, [-1]),
    ):
        with pytest.raises(opsreg.ArgumentError) as caught:
            segmented_polynomial(*arguments)
        messages.append(str(caught.value).partition(": ")[2])
    assert_expected_inline(
        "\n".join(messages),
        """\
inputs has 2 tensors, but the polynomial takes 3
inputs[2] has shape [13, 2], but must be [rows, 3]
inputs[0] has shape [5, 18], which makes elements 5, but by indices[0] it must be 13
inputs[1] is float64, but must be float32 like inputs[0]
inputs[0] has shape [13, 18], but must be [1, 18]
indices has 1 tensors, but indexing is 'e,0,e->1', and must name each of them and no other
rows has 0 sizes, but 1 outputs are indexed
rows[0] is -1, but must be at least 0""",
    )


def test_a_sum_over_channels_is_added_once_though_a_thread_has_several():
    """Triton makes an atomic for each register that holds a copy."""
    path = Path((Factor(0, 0, "uw"),), Factor(1, 0, "u"), "", (1.0,))
    text = Polynomial((((4, 64),),), (((4,), (1,)),), (path,)).text
    with simulation.built_for("sm90") as binaries:
        segmented_polynomial([torch.ones(3, 256)], text, "e->e", [], [])
    assert "BlockedLayout([1, 4], [2, 16]" in "".join(
        linecache.getlines(binaries[0].src.fn.fn.__code__.co_filename)
    )
    assert len(re.findall(r"(?:atom|red)\.global", binaries[0].asm["ptx"])) == 2
