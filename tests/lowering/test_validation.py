from contextlib import nullcontext

import numpy
import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor

import opsreg
from opsreg._torch import backends
from opsreg.ops import hstu_attention
from opsreg.testing import simulation


def attend(**changes):
    q = torch.ones(16, 2, 8)
    good = {"q": q, "k": q, "v": q, "offsets": torch.tensor([0, 4, 16]), "max_len": 12}
    return hstu_attention(**good | changes)


def test_a_bad_argument_is_named_with_what_came_and_what_is_needed():
    def refusal(**changes):
        with pytest.raises(opsreg.ArgumentError) as caught:
            attend(**changes)
        return str(caught.value).removeprefix("opsreg::hstu_attention: ")

    messages = [
        refusal(q=torch.ones(16, 16)),
        refusal(k=torch.ones(16, 2, 9)),
        refusal(v=torch.ones(16, 2, 8).half()),
        refusal(v=torch.ones(16, 2, 8, device="meta")),
        refusal(v=torch.ones(16, 2, 8).to_sparse()),
        refusal(offsets=[0, 4, 16]),
        refusal(offsets=torch.tensor([0.0, 16.0])),
        refusal(offsets=torch.tensor([0, 12, 8, 16])),
        refusal(offsets=torch.tensor([0, 9, 17])),
        refusal(max_len=11),
        refusal(max_len=12.0),
        refusal(divisor=0),
        refusal(num_targets=torch.tensor([5, 0])),
        refusal(num_targets=torch.tensor([1])),
        refusal(time_bias=torch.ones(4)),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
q has shape [16, 16], but must be [tokens, heads, qk_width]
k has shape [16, 2, 9], which makes qk_width 9, but by q it must be 8
v is float16, but must be float32 like q
v is on meta and q on cpu, but all tensors must be on one device
v is sparse or nested, but must be dense
offsets is of type list, but must be Tensor
offsets is float32, but must be int32 or int64
offsets[2] is 8, but offsets must not be negative or fall
offsets ends at 17, but must end within the rows of q, 16
the length of sequence[1] is 12, but must be 0 to max_len, 11
max_len is of type float, but must be int
divisor is 0, but must be at least 1
num_targets[0] is 5, but must be 0 to its sequence's length, 4
num_targets has shape [1], which makes batch 1, but by offsets it must be 2
time_bias is given, but timestamps, which it needs, is None""",
    )


@pytest.mark.parametrize(
    "bad", [{"n": 1.5}, {"n": None}, {"dims": [0.5]}, {"dims": 0}, {"dtype": "half"}, {"f": "1"}]
)
def test_every_kind_of_scalar_is_checked(name, bad):
    @opsreg.op(name)
    def op(x: Tensor, n: int, dims: list[int] | None, dtype: torch.dtype, f: float) -> Tensor:
        return x + 1

    good = {"n": 1, "dims": [0], "dtype": torch.half, "f": 1}
    assert op(torch.ones(()), **good) == 2
    with pytest.raises(opsreg.ArgumentError, match=f"{next(iter(bad))} is of type"):
        op(torch.ones(()), **good | bad)


def test_a_bad_call_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'causal'"):
        attend(causal=True)
    with pytest.raises(TypeError, match="missing a required argument: 'lengths'"):
        opsreg.ops.jagged_offsets()
    with pytest.raises(TypeError, match="too many positional arguments"):
        opsreg.ops.jagged_offsets(torch.ones(1), torch.ones(1))


def test_values_are_checked_on_every_call_unless_turned_off():
    falling = torch.tensor([0, 12, 8])
    attend()
    with pytest.raises(opsreg.ArgumentError, match=r"offsets\[2\] is 8"):
        attend(offsets=falling)
    with opsreg.checked(False):
        assert attend(offsets=falling).isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": torch.tensor([0, 12, 8])}, r"offsets\[2\] is 8"),
        ({"offsets": torch.tensor([0, 8, 17])}, "offsets ends at 17"),
        ({"offsets": torch.tensor([0, 3, 16])}, "is 13, but must be 0 to max_len"),
    ],
)
def test_compiled_code_gives_nan_for_bad_offsets_and_names_them_if_checked(
    traced, changes, message
):
    compiled = traced(attend, dynamic=True)
    assert compiled(**changes)[3:].isnan().all()
    with opsreg.checked():
        torch.testing.assert_close(compiled(offsets=torch.tensor([0, 4, 16])), attend())
        with pytest.raises(opsreg.ArgumentError, match=message):
            compiled(**changes)


@pytest.mark.parametrize("checks", [False, True])
def test_a_kernel_that_checks_offsets_itself_is_left_to_do_so(name, checks):
    @opsreg.op(name, jagged={"offsets": "x"})
    def doubled(x: Tensor, offsets: Tensor) -> Tensor:
        return 2 * x

    doubled.kernel("own", checks_offsets=checks)(lambda x, offsets: x + x)
    with opsreg.checked(False):
        got = doubled(torch.ones(3), torch.tensor([0, 4]))
    assert got.isnan().tolist() == [not checks] * 3


@pytest.mark.parametrize("lengths", [[5, 4], [3, 3], [9, -1], [2**63 - 1, 9]])
@pytest.mark.parametrize("route", ["reference", "triton"])
def test_models_give_nan_for_lengths_that_do_not_divide_their_ids(device, routed, route, lengths):
    config = opsreg.nn.HSTUConfig.nvidia(width=8, heads=1, qk_width=8, v_width=8, divisor=8)
    ranker = opsreg.nn.HSTURanker(config, layers=1, items=9, actions=9, max_len=32).to(device)
    ids, lengths = torch.arange(8, device=device), torch.tensor(lengths, device=device)
    with opsreg.checked(False), routed(route), torch.no_grad():
        assert ranker(ids, ids, lengths, ids[:3], ids[1:3]).isnan().all()
        for pooling in (None, "sum"):
            tables = opsreg.nn.DynamicEmbeddingCollection(2, {"a": 9, "b": 9}, pooling=pooling)
            assert tables.to(device)(ids, lengths).isnan().all()


@pytest.mark.parametrize(
    "numbers",
    [
        {"max_len": numpy.int64(12), "alpha": numpy.float32(0.5)},
        {"max_len": torch.tensor([12]), "alpha": torch.tensor(0.5, dtype=torch.float64)},
    ],
)
def test_numpys_scalars_and_tensors_of_one_element_are_numbers(traced, numbers):
    for function in (attend, traced(attend)):
        torch.testing.assert_close(function(**numbers), attend(alpha=0.5))
    with pytest.raises(opsreg.ArgumentError, match="max_len has several elements"):
        attend(max_len=torch.tensor([12, 12]))


@pytest.mark.parametrize("route", ["reference", "triton"])
def test_a_float_that_varies_is_not_compiled_in(device, graphs, route):
    def step(weight, lr):
        slots = torch.arange(2, device=device)
        opsreg.ops.embedding_update(weight, slots, torch.ones_like(weight[0]), lr=lr)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else backends.collecting(graphs)
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    weight = torch.zeros(1, 2, 8, device=device)
    with opsreg.pin(route), nullcontext() if device == "cuda" else simulation.simulated("sm90"):
        for n in range(1, 6):
            with torch.compiler.set_stance("fail_on_recompile" if n > 2 else "default"):
                compiled(weight, n / 4)
    assert weight.unique().tolist() == [-15 / 4]


def test_a_derived_fake_refuses_for_a_kernel_what_the_reference_would(name):
    @opsreg.op(name)
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    product.kernel("trusting")(lambda a, b: a.new_zeros(len(a), b.shape[1]))
    with pytest.raises(opsreg.ArgumentError, match=r"refuses a float32\[2, 3\], b float32\[4, 5\]"):
        product(torch.ones(2, 3), torch.ones(4, 5))


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (lambda x: x[:1], r"returned float32\[1\] as output 0, but the op gives float32\[2\]"),
        (lambda x: x.double(), r"returned float64\[2\]"),
        (lambda x: (x, x), "returned 2 values"),
    ],
)
def test_a_kernel_that_breaks_the_declaration_raises_every_time(name, kernel, problem):
    @opsreg.op(name)
    def negate(x: Tensor) -> Tensor:
        return -x

    negate.kernel("wrong")(kernel)
    for _ in range(2):
        with pytest.raises(opsreg.DeclarationError, match=problem):
            negate(torch.ones(2))
