"""The heaviest rank's load over the mean, for A4's lengths on 8 ranks. It needs no GPU.

python -m benchmarks.balancing
"""

import torch

from benchmarks import batches
from opsreg.distributed import hstu_flops, partition
from opsreg.nn import HSTUConfig

RANKS = 8

if __name__ == "__main__":
    lengths = batches.histories(256, 8192, skewed=True, device="cpu")[0].diff().double()
    config = HSTUConfig.nvidia(width=512, heads=4, qk_width=128, v_width=128, divisor=8192)
    models = {
        "hstu_flops": hstu_flops(config, lengths),
        "attention alone": lengths**2,
        "NVIDIA's": 10 * lengths * 512**2 + 4 * 4 * lengths**2 * 512,
    }
    print(f"{'cost':16} {'in order':>9} {'balanced':>9} {'refined':>9} {'least':>9}")
    for name, costs in models.items():
        ways = [torch.arange(len(costs)).view(RANKS, -1)]
        ways += [torch.tensor(partition(costs, RANKS, refine=refine)) for refine in (False, True)]
        # No rank can do better than the heaviest sample with all the lightest.
        alone = costs.max() + costs.sort().values[: len(costs) // RANKS - 1].sum()
        loads = *(costs[way].sum(1).max() for way in ways), max(alone, costs.sum() / RANKS)
        print(f"{name:16}", *(f"{load * RANKS / costs.sum():9.3f}" for load in loads))
