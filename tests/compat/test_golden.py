"""The peers' own outputs and gradients, through `opsreg.compat`, on every route."""

import contextlib
import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import opsreg
from opsreg.compat import cuequivariance, fbgemm, meta, nvidia
from opsreg.testing import simulation

FOLDER = os.environ.get("OPSREG_GOLDEN")
FAMILIES = ("hstu", "pair") if FOLDER else ()
FILES = sorted(path for name in FAMILIES for path in Path(FOLDER, name).glob("*.safetensors"))
needs_files = pytest.mark.skipif(not FOLDER, reason="OPSREG_GOLDEN does not name the golden files")


def stu_stack(args, state, device):
    config = meta.STULayerConfig(**args.pop("config"))
    stack = meta.STUStack([meta.STULayer(config) for _ in range(args.pop("num_layers"))])
    stack.load_state_dict(state)
    return stack.to(device).eval()


def run(op, inputs, args, state, device):
    """The outputs, and the model if there is one."""
    if op == "STUStack.forward":
        stack = stu_stack(args, state, device)
        return [stack(**inputs, **args)], stack
    if op == "STUStack.cached_forward":
        stack, inputs = stu_stack(args, state, device), dict(inputs)
        delta = inputs.pop("delta_x"), inputs.pop("delta_num_targets")
        return [stack(**inputs, **args), stack.cached_forward(*delta)], stack
    if op == "research.HSTU":
        model = meta.research_hstu(state, **args)
        return [model(**inputs), model.encode(**inputs)], model
    if op == "jagged_to_padded_dense":
        return [fbgemm.jagged_to_padded_dense(inputs["values"], [inputs["offsets"]], **args)], None
    if op == "dense_to_jagged":
        return fbgemm.dense_to_jagged(inputs["dense"], [inputs["offsets"]], **args)[:1], None
    if op == "attention_pair_bias":
        results = cuequivariance.attention_pair_bias(**{"b_ln_a": None, **inputs}, **args)
        return [x for x in results if x is not None], None
    others = {
        "triangle_attention": cuequivariance.triangle_attention,
        "triangle_multiplicative_update": cuequivariance.triangle_multiplicative_update,
        "nvidia_hstu_mha": nvidia.hstu_mha,
        "asynchronous_complete_cumsum": fbgemm.asynchronous_complete_cumsum,
    }
    result = (others.get(op) or getattr(meta, op))(**inputs, **args)
    return result if isinstance(result, tuple) else [result], None


def read(path, device):
    with safe_open(path, "pt", device=device) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return file.metadata()["op"], json.loads(file.metadata()["args"]), tensors


def within(tensors, prefix):
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}


@contextlib.contextmanager
def routed(route):
    if route == "default":
        yield
    elif route == "reference":
        with opsreg.pin("reference"):
            yield
    else:
        watch = simulation.interpreted if route == "interpreter" else simulation.recorded
        with opsreg.pin("triton"), watch() as launches:
            yield
        assert launches


@needs_files
def test_all_cases_are_found():
    assert len(FILES) >= 51


@needs_files
@pytest.mark.parametrize(
    "route", ["reference", "default", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem)
def test_matches_the_peer(path, route):
    device = "cuda" if route == "gpu" else "cpu"
    op, args, tensors = read(path, device)
    section = partial(within, tensors)
    # The pair files have no gradient for masks, nor for the biases that softmax cancels.
    inputs = {k: x.requires_grad_(f"grad.{k}" in tensors) for k, x in section("in.").items()}
    with routed(route):
        outputs, model = run(op, inputs, args, section("state."), device)
        if upstream := section("grad_out."):
            torch.autograd.backward([outputs[int(n)] for n in upstream], [*upstream.values()])

    leaves = inputs | (dict(model.named_parameters()) if model else {})
    got = {f"out.{n}": x for n, x in enumerate(outputs)}
    got |= {f"grad.{name}": x.grad for name, x in leaves.items() if x.requires_grad}
    assert got.keys() == {key for key in tensors if key.startswith(("out.", "grad."))}
    moves_data = path.stem.startswith("jagged") and "bmm" not in path.stem
    for key, x in got.items():
        tolerance = 0 if moves_data else 1e-4 * tensors[key].abs().max().item()
        torch.testing.assert_close({key: x}, {key: tensors[key]}, rtol=0, atol=tolerance)


ATTENTION = [x for x in FILES if x.match("hstu/attention_*") or x.match("hstu/nvidia_attention_*")]


@needs_files
@pytest.mark.hopper
@pytest.mark.parametrize("path", ATTENTION or [None], ids=lambda path: path and path.stem)
def test_attention_on_hopper_matches_the_peer(path):
    """That route needs 16 bits, and heads that zeros have made 64 wide."""
    op, args, tensors = read(path, "cuda")
    keys = ["out.0", "grad.q", "grad.k", "grad.v"]

    def widened(key, dtype=torch.float16):
        return torch.nn.functional.pad(tensors[key], (0, 64 - tensors[key].shape[2])).to(dtype)

    def passes(route):
        leaves = {name: widened(f"in.{name}").requires_grad_() for name in "qkv"}
        with opsreg.pin(route, opsreg.ops.hstu_attention), simulation.recorded() as launches:
            (out,), _ = run(op, within(tensors, "in.") | leaves, dict(args), {}, "cuda")
            grads = torch.autograd.grad(out, [*leaves.values()], widened("grad_out.0"))
        assert any("hopper" in x.kernel.__name__ for x in launches) == (route == "hopper")
        return out, *grads

    for key, got, rounded in zip(keys, passes("hopper"), passes("reference"), strict=True):
        opsreg.testing.assert_accurate(got, rounded, widened(key, torch.float64), key)


TRIANGLES = [x for x in FILES if x.match("pair/trimul_*")]


def doubled(name, x):
    """With every channel twice, the norms and the result are the same."""
    if name == "mask":
        return x
    if name.startswith(("p_in", "g_in")):
        x = torch.cat([side for side in x.chunk(2) for _ in range(2)])
    elif name != "x":
        x = torch.cat([x, x])
    return x if x.ndim == 1 else torch.cat([x, x], -1) / (1 if name == "x" else 2)


@needs_files
@pytest.mark.hopper
@pytest.mark.parametrize("path", TRIANGLES or [None], ids=lambda path: path and path.stem)
def test_triangle_multiplication_on_hopper_matches_the_peer(path):
    op, args, tensors = read(path, "cuda")
    inputs, grads = within(tensors, "in."), within(tensors, "grad.")

    def passes(route):
        leaves = {name: x.half().requires_grad_(name in grads) for name, x in inputs.items()}
        wide = {name: doubled(name, x) for name, x in leaves.items()}
        with opsreg.pin(route), simulation.recorded() as launches:
            out = run(op, wide, args, {}, "cuda")[0][0].chunk(2, -1)[0]
            out.backward(tensors["grad_out.0"].half())
        assert any("before" in x.kernel.__name__ for x in launches) == (route == "hopper")
        return {"out.0": out} | {f"grad.{name}": leaves[name].grad for name in grads}

    rounded = passes("reference")
    torch.testing.assert_close(rounded["out.0"].float(), tensors["out.0"], atol=0.02, rtol=0.02)
    for key, got in passes("hopper").items():
        opsreg.testing.assert_accurate(got, rounded[key], tensors[key].double(), key)
