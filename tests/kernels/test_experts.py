import pytest
import torch
import triton

import opsreg

SORTS = {"_sort_few_kernel", "_sort_kernel"}


@pytest.mark.parametrize(("tokens", "sort"), [(8, "_sort_few_kernel"), (3000, "_sort_kernel")])
def test_the_first_call_builds_the_sort_that_another_size_takes(monkeypatch, tokens, sort):
    seen = {False: set(), True: set()}

    def run(kernel, *args, warmup, **kwargs):
        seen[warmup] |= {kernel.__name__} & SORTS

    monkeypatch.setattr(triton.JITFunction, "run", run)
    shapes = (tokens, 64), (tokens, 4), (20, 256, 64), (20, 64, 128)
    x, weights, gate_up, down = (torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes)
    with opsreg.targets.assume(opsreg.targets.named("sm90")):
        opsreg.ops.moe_experts(x, weights.long(), weights, gate_up, down)
    assert seen == {False: {sort}, True: SORTS - {sort}}
