import copy
import io

import cuequivariance as cue
import pytest
import torch
from expecttest import assert_expected_inline

import opsreg
from opsreg import nn

FEATURES, HARMONICS = "8x0e+8x1o", "0e+1o+2e"
WIDE = {"dtype": torch.float64}


class Layer(torch.nn.Module):
    """Every module but the rotation."""

    def __init__(self, layout):
        super().__init__()
        options = {"layout": layout, **WIDE}
        self.harmonics = nn.SphericalHarmonics([0, 1, 2])
        self.convolution = nn.ChannelWiseTensorProduct(FEATURES, HARMONICS, ["0e", "1o"], **options)
        self.linear = nn.EquivariantLinear(
            self.convolution.irreps_out, FEATURES, weight_classes=3, **options
        )
        self.contraction = nn.SymmetricContraction(
            FEATURES, FEATURES, 2, 3, original_mace=True, **options
        )
        self.connected = nn.FullyConnectedTensorProduct(FEATURES, "2x0e", FEATURES, **options)

    def forward(self, x, vectors, senders, receivers, elements):
        edges = {"indices_1": senders, "indices_out": receivers, "size_out": x.shape[0]}
        y = self.linear(self.convolution(x, self.harmonics(vectors), **edges), None, elements)
        return self.connected(self.contraction(y, elements), x[:, :2])


def graph(atoms, edges, device="cpu"):
    senders, receivers = torch.randint(atoms, (2, edges), device=device)
    x, vectors = (torch.randn(n, device=device, **WIDE) for n in ((atoms, 32), (edges, 3)))
    return x, vectors, senders.clone(), receivers.clone(), torch.randint(3, (atoms,), device=device)


@pytest.mark.parametrize("route", ["reference", "triton"])
@pytest.mark.parametrize("layout", ["ir_mul", "mul_ir"])
def test_rotating_the_input_rotates_the_output(layout, route, routed, device):
    layer, (x, vectors, *indices) = Layer(layout).to(device), graph(4, 9, device)
    features, space = nn.Rotation(FEATURES, layout=layout), nn.Rotation("1o")
    angles = 0.3, torch.tensor([1.1], device=device, **WIDE), -2.0
    with routed(route), torch.no_grad():
        out, turned = layer(x, vectors, *indices), features(*angles, x)
        got = layer(turned, space(*angles, vectors), *indices)
        torch.testing.assert_close(got, features(*angles, out), rtol=1e-10, atol=1e-10)
    assert (got - out).norm() > 0.1 * out.norm()


def test_the_layouts_differ_only_by_a_transposition():
    ours, theirs, (x, *rest) = Layer("ir_mul"), Layer(None), graph(4, 9)
    theirs.load_state_dict(ours.state_dict())
    turn = nn.TransposeIrrepsLayout(FEATURES, source=cue.ir_mul, target=cue.mul_ir)
    torch.testing.assert_close(theirs(turn(x), *rest), turn(ours(x, *rest)))


def test_a_whole_model_is_copied_and_saved():
    layer, arguments, file = Layer("ir_mul"), graph(4, 9), io.BytesIO()
    torch.save(copy.deepcopy(layer), file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(*arguments), layer(*arguments))
    assert_expected_inline(
        str({k: [*x.shape] for k, x in layer.state_dict().items()}),
        """{'convolution.weight': [1, 40], 'linear.weight': [3, 320], 'contraction.weight': [3, 6, 8], 'contraction.projection': [6, 5], 'connected.weight': [1, 256]}""",
    )


def test_one_graph_serves_every_count_of_atoms_and_edges(traced, graphs, device):
    layer = Layer("mul_ir").to(device)
    compiled = traced(layer, dynamic=True)
    watch = opsreg.testing.simulation.simulated("sm90") if device == "cpu" else torch.no_grad()
    with watch, torch.no_grad():
        for sizes in (4, 9), (6, 5):
            arguments = graph(*sizes, device)
            torch.testing.assert_close(compiled(*arguments), layer(*arguments))
    assert len(graphs) == 1


def test_symbolic_tracing_keeps_a_polynomial_whole():
    model, x = torch.nn.Sequential(nn.EquivariantLinear(FEATURES, "2x1o")), torch.randn(5, 32)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_mixed_dtypes_are_computed_in_the_widest():
    linear = cue.descriptors.linear(cue.Irreps("O3", "2x0e"), cue.Irreps("O3", "0e"))
    weight, x = torch.tensor([[1.0, -1.0]]), torch.tensor([[1 + 2**-40, 1]], **WIDE)
    [out] = nn.SegmentedPolynomial(linear, math_dtype="float32")([weight, x])
    assert (out.dtype, out.item()) == (torch.float32, pytest.approx(2**-40.5, rel=1e-3, abs=0))
    assert nn.SegmentedPolynomial(linear, output_dtype_map=[1])([weight, x])[0].dtype == x.dtype


def test_misuse_is_named():
    x, index = torch.randn(5, 32), torch.zeros(5, dtype=torch.long)
    linear = nn.EquivariantLinear(FEATURES, FEATURES)
    product = nn.ChannelWiseTensorProduct(FEATURES, "0e")
    messages = []
    for misuse in (
        lambda: linear(x, linear.weight),
        lambda: linear(x[0]),
        lambda: linear(x[:, 1:]),
        lambda: nn.EquivariantLinear(FEATURES, FEATURES, shared_weights=False)(x),
        lambda: nn.EquivariantLinear(FEATURES, FEATURES, weight_classes=2)(x),
        lambda: nn.EquivariantLinear(FEATURES, FEATURES, layout="mul"),
        lambda: nn.EquivariantLinear(FEATURES, cue.Irreps("SO3", "0")),
        lambda: nn.EquivariantLinear("0e", "0e", shared_weights=False, internal_weights=True),
        lambda: product(x, x[:, :1], indices_out=index),
        lambda: linear.f([linear.weight, x], {2: index}),
        lambda: linear.f([linear.weight, x], None, None, {0: index}),
        lambda: linear.f([linear.weight, x], None, {0: 3}),
        lambda: nn.SymmetricContraction(FEATURES, "4x0e", 2, 3),
        lambda: nn.SphericalHarmonics([1, 0]),
        lambda: nn.SegmentedPolynomial("x * y"),
    ):
        with pytest.raises(opsreg.ArgumentError) as caught:
            misuse()
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
weight is given, but the module has internal weights
x has shape [32], but must be [rows, 32]
x has shape [5, 31], but must be [rows, 32]
weight must be given, since the module has no internal weights
weight_indices must pick among the 2 classes
layout is 'mul', but must be one of ['mul_ir', 'ir_mul']
irreps must be of one group, but these are irreps_in of O3, irreps_out of SO3
internal weights, and classes of them, need shared_weights=True
indices_out is given, so size_out must be too
input_indices has the key 2, but needs 0 to 1
output 0 has an index, so output_shapes must give its rows
output_shapes[0] has 3 rows, but with no index it must have 1, or one for each of the 5 elements
irreps_in is 8x0e+8x1o and irreps_out 4x0e, but all their blocks must have one multiplicity
ls is [1, 0], but must be degrees that rise from 0 or more
polynomial is of type str, but must be a cuequivariance.SegmentedPolynomial""",
    )
