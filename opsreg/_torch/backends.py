"""Backends for `torch.compile` that show what a GPU would get, and run the graphs as they are."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opsreg._torch import patches


def collecting(graphs: list[torch.fx.Graph]) -> Any:
    """It lists the graphs that Inductor would get."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def collect(module: torch.fx.GraphModule, _: Any) -> Any:
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    return aot_autograd(
        fw_compiler=collect,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )


@contextmanager
def writing_triton(sources: list[str]) -> Iterator[Any]:
    """Within the block, it lists the Triton code that Inductor writes for graphs on the CPU."""
    from torch._functorch import config as autograd_config
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def write(module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        plain, before = torch.fx.GraphModule(module, copy.deepcopy(module.graph)), len(sources)
        try:
            compile_fx_inner(module, inputs, **options)
        except Exception:
            if len(sources) == before:
                raise
        return make_boxed_func(plain)

    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        autograd_config.patch(enable_autograd_cache=False),
        patches.stopping_at_source(sources),
    ):
        yield lambda module, inputs: compile_fx(module, inputs, inner_compile=write)
