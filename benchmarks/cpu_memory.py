"""The peak memory of eager CPU attention on 200 short histories beside one of 4,000 tokens.

python -m benchmarks.cpu_memory
"""

import resource
import time

import torch

import opsreg


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    torch.manual_seed(0)
    offsets = opsreg.ops.jagged_offsets(
        torch.cat([torch.randint(1, 100, (200,)), torch.tensor([4000])])
    )
    q, k, v = (torch.randn(int(offsets[-1]), 4, 128, requires_grad=True) for _ in range(3))
    before, start = peak_gb(), time.perf_counter()
    opsreg.ops.hstu_attention(q, k, v, offsets, max_len=4000).sum().backward()
    seconds = time.perf_counter() - start
    print(f"The process peaked at {peak_gb():.2f} GB, from {before:.2f} GB, in {seconds:.1f} s")
