"""The first attention call with a cold cache, and the first at each later batch size.

python -m benchmarks.first_call
"""

import os
import tempfile
import time

import torch

import opsreg
from benchmarks import batches

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for batch, longest in ((64, 4096), (1, 1), (2, 16), (15, 333), (16, 8192), (3000, 50)):
            offsets, targets = batches.histories(batch, longest)
            q, k, v = (batches.rows(int(offsets[-1]), 4, 128) for _ in range(3))
            grad = torch.randn_like(v)
            torch.cuda.synchronize()
            start = time.perf_counter()
            out = opsreg.ops.hstu_attention(
                q,
                k,
                v,
                offsets,
                max_len=longest,
                alpha=128**-0.5,
                divisor=longest,
                num_targets=targets,
            )
            out.backward(grad)
            torch.cuda.synchronize()
            print(f"batch {batch:4}, up to {longest:4} tokens: {time.perf_counter() - start:.3f} s")
