"""Inputs that have parts."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree

import opsreg
from opsreg.export.building import tracing
from opsreg.export.building.describe import describe
from opsreg.export.runtime import structures
from opsreg.export.runtime.checks import Checks


class Keyed:
    """As TorchRec's, which also keeps its offsets once they are asked for."""

    def __init__(self, keys, values, weights=None, lengths=None, offsets=None):
        self.keys, self.values, self.lengths = lambda: keys, lambda: values, lambda: lengths
        self.weights_or_none, self.variable_stride_per_key = lambda: weights, lambda: False
        self.parts = {
            "_values": values,
            "_weights": weights,
            "_lengths": lengths,
            "_offsets": offsets,
        }


_pytree.register_pytree_node(
    Keyed,
    lambda x: ([*x.parts.values()], x.keys()),
    lambda parts, keys: Keyed(keys, *parts),
    flatten_with_keys_fn=lambda x: (
        [(_pytree.GetAttrKey(name), part) for name, part in x.parts.items()],
        x.keys(),
    ),
    serialized_type_name="tests.Keyed",
)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, batch):
        return self.function(batch)


def described(function, example, shapes):
    with tracing.for_inference(model := Model(function)):
        return describe(tracing.trace(model, (example,), shapes), {}, (example,))


def test_a_keyed_tensors_parts_have_names_keys_and_rules():
    lengths = torch.tensor([1, 2, 0, 2])
    example = Keyed(["a", "b"], torch.arange(5), None, lengths, opsreg.ops.jagged_offsets(lengths))
    shapes = torch.export.ShapesCollection()
    shapes[example.values()], shapes[lengths] = {0: Dim("ids")}, {0: Dim("bags")}
    manifest = described(lambda x: x.values().sum() + x.lengths(), example, shapes)
    assert [(x.name, x.role, x.keys) for x in manifest.tensors] == [
        ("batch_values", None, ("a", "b")),
        ("batch_lengths", "lengths of batch_values", ("a", "b")),
    ]
    checks = Checks(manifest, 0)
    with pytest.raises(opsreg.ArgumentError, match=r"batch_lengths.sum\(\) is 5, but must be 6"):
        checks.values(given := [torch.arange(6), lengths], checks.sizes(given))
    with pytest.raises(opsreg.ArgumentError, match=r"\(bags % 2\) == 0, but bags = 3"):
        checks.sizes([torch.arange(6), lengths[:3]])


def nested(*lengths):
    offsets = opsreg.ops.jagged_offsets(torch.tensor(lengths))
    return torch.nested.nested_tensor_from_jagged(torch.randn(sum(lengths), 2), offsets)


def padded(x):
    return opsreg.ops.jagged_to_padded(x.values().relu(), x.offsets(), 6)


SHAPES = ({"values": {0: Dim("rows")}, "offsets": {0: Dim("users", min=1) + 1}},)


def test_a_nested_tensor_is_its_values_and_offsets():
    manifest = described(padded, nested(2, 3), SHAPES)
    assert [(x.name, x.role) for x in manifest.tensors] == [
        ("batch_values", None),
        ("batch_offsets", "offsets of batch_values"),
    ]
    with pytest.raises(opsreg.ArgumentError, match="must be contiguous, and have the layout"):
        structures.plain(nested(2, 3).transpose(1, 2))
    with pytest.raises(opsreg.PackageError, match=r"only a nested tensor's values\(\) and offsets"):
        described(torch.relu, nested(2, 3), SHAPES)


@pytest.mark.full
def test_a_package_takes_a_nested_tensor(tmp_path):
    path = opsreg.export.package(
        Model(padded), (nested(2, 3),), tmp_path / "a", dynamic_shapes=SHAPES
    )
    loaded, x = opsreg.export.load(path), nested(4, 0, 1)
    torch.testing.assert_close(loaded(x), padded(x))
    named = {"batch_values": x.values(), "batch_offsets": x.offsets()}
    torch.testing.assert_close(loaded.run(named), {"output": padded(x)})


def test_jit_trace_is_refused_by_name():
    with pytest.raises(
        opsreg.RouteError, match=r"torch\.jit\.trace cannot record opsreg::jagged_off"
    ):
        torch.jit.trace(lambda x: opsreg.ops.jagged_offsets(x), torch.tensor([1, 2]))
