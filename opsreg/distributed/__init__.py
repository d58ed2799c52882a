"""Training across processes, on `torch.distributed`. Without a process group, each acts for one."""

from opsreg.distributed.balancing import balance, global_mean, hstu_flops, partition
from opsreg.distributed.checkpoint import load, save
from opsreg.distributed.sharding import shard

__all__ = ["balance", "global_mean", "hstu_flops", "load", "partition", "save", "shard"]
