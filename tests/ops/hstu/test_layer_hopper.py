"""Which layers the Gluon products take, and their results on many tiles."""

import functools

import pytest
import torch
import triton

import opsreg
from opsreg.ops import hstu_attention_layer
from opsreg.testing import simulation

PRODUCTS = {"projection_kernel", "output_kernel"}
EPS = 0.1
"""With less, the norm of a first token's tiny attention would set every greatest error."""
FORMS = {
    "production": (512, 4, 128, {"concat_u": True, "concat_attention": "raw"}),
    "research": (256, 2, 64, {"silu_all": True, "recompute": False}),
    "grouped": (384, 3, 128, {"group_norm": True, "concat_attention": "normalized"}),
    "bare": (128, 1, 128, {"silu_all": True}),
}


def tensors(form, rows):
    width, heads, head_width, options = FORMS[form]
    columns = heads * head_width
    parts = 1 + ("concat_u" in options) + ("concat_attention" in options)
    scales = heads if "group_norm" in options else columns
    made = {
        "x": torch.randn(rows, width) + 3 * torch.randn(rows, 1),
        "uvqk_weight": torch.randn(width, 4 * columns) / width**0.5,
        "output_weight": torch.randn(parts * columns, width) / columns**0.5,
    }
    sizes = {"uvqk_bias": 4 * columns, "output_bias": width}
    sizes |= {"input_norm_weight": width, "input_norm_bias": width}
    sizes |= {"output_norm_weight": scales, "output_norm_bias": scales}
    return made | {name: torch.randn(n) for name, n in sizes.items() if form != "bare"}


def passes(form, given, route, dtype, **more):
    """The result, and every gradient."""
    _, heads, width, options = FORMS[form]
    given = {name: x.to("cuda", dtype).requires_grad_() for name, x in given.items()}
    rows = len(given["x"])
    torch.cuda.manual_seed(0)
    with opsreg.pin(route), simulation.recorded() as launches:
        out = hstu_attention_layer(
            offsets=torch.tensor([*range(0, rows, 333), rows]).cuda(), heads=heads, qk_width=width,
            v_width=width, max_len=333, alpha=0.02, divisor=30, eps=EPS, **given, **options, **more,
        )  # fmt: skip
        grads = torch.autograd.grad(out, [*given.values()], given["x"].detach().flip(0))
    assert ({one.kernel.__name__ for one in launches} >= PRODUCTS) == (route == "hopper")
    return [out.detach(), *grads]


@pytest.mark.parametrize(
    ("width", "rows", "ran", "built"),
    [
        (128, 9000, PRODUCTS, set()),
        (128, 90, set(), PRODUCTS),
        (640, 9000, {"output_kernel"}, set()),
        (72, 9000, set(), set()),
    ],
)
def test_few_rows_and_other_widths_take_the_portable_products(monkeypatch, width, rows, ran, built):
    seen = {False: set(), True: set()}

    def run(kernel, *args, warmup, **kwargs):
        seen[warmup] |= {kernel.__name__} & PRODUCTS

    monkeypatch.setattr(triton.JITFunction, "run", run)
    shapes = (rows, width), (width, 256), (64, width)
    x, uvqk, output = (torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes)
    with opsreg.targets.assume(opsreg.targets.named("sm90")):
        sizes = {"heads": 1, "qk_width": 64, "v_width": 64, "max_len": rows}
        hstu_attention_layer(x, torch.tensor([0, rows]), uvqk, output, **sizes)
    assert seen == {False: ran, True: built}


def test_building_the_portable_products_multiplies_nothing(monkeypatch):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)
    shapes = (40_000, 512), (512, 256), (64, 512)
    x, uvqk, output = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    sizes = {"heads": 1, "qk_width": 64, "v_width": 64, "max_len": 40_000}
    with opsreg.targets.assume(opsreg.targets.named("sm90")), torch.profiler.profile() as profile:
        hstu_attention_layer(x, torch.tensor([0, 40_000]), uvqk, output, **sizes)
    names = {event.name for event in profile.events()}
    assert "aten::new_empty" in names
    assert not names & {"aten::mm", "aten::addmm"}


@pytest.mark.hopper
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "dtype"), [(70, torch.float16), (40_001, torch.bfloat16)])
def test_each_form_is_right(form, rows, dtype):
    def draw():
        return {name: x.to(dtype) for name, x in tensors(form, rows).items()}

    def references(given):
        rounded, exact = (passes(form, given, "reference", x) for x in (dtype, torch.float64))
        return [*zip(rounded, exact, strict=True)]

    given, others = draw(), functools.cache(lambda: [references(draw()) for _ in range(10)])
    pairs = zip(passes(form, given, "hopper", dtype), references(given), strict=True)
    for n, (got, pair) in enumerate(pairs):
        opsreg.testing.assert_accurate(got, *pair, others=lambda n=n: [x[n] for x in others()])


@pytest.mark.hopper
@pytest.mark.parametrize("form", FORMS)
def test_repeated_passes_give_the_same_bits(form):
    given = {name: x.cuda() for name, x in tensors(form, 40_001).items()}
    first = passes(form, given, "hopper", torch.bfloat16)
    for _ in range(30):
        assert all(map(torch.equal, passes(form, given, "hopper", torch.bfloat16), first))


@pytest.mark.hopper
@pytest.mark.parametrize("form", ["production", "grouped"])
def test_with_dropout_it_gives_what_the_triton_route_does(form):
    given = {name: x.bfloat16() for name, x in tensors(form, 3000).items()}
    ways = ("hopper", torch.bfloat16), ("triton", torch.bfloat16), ("triton", torch.float32)
    for results in zip(*(passes(form, given, *way, dropout=0.3) for way in ways), strict=True):
        opsreg.testing.assert_accurate(*results)


@pytest.mark.hopper
def test_rows_past_two_billion_elements_are_right():
    """The conformance suite's check of that needs Triton's interpreter."""
    given = {name: x.cuda().bfloat16() for name, x in tensors("production", 333).items()}
    many = given | {"x": given["x"].repeat(3200, 1)}
    alone, among = (passes("production", x, "hopper", torch.bfloat16) for x in (given, many))
    for n in range(2):
        assert torch.equal(among[n][-333:], alone[n])
