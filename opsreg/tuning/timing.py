"""Times launches on the GPU."""

import statistics
import time
from collections.abc import Sequence

import torch

from opsreg.launching.launches import with_scratch
from opsreg.testing.simulation import Launch


def milliseconds(launches: Sequence[Launch], repeats: int) -> float:
    """The median of replays of a CUDA graph, which leaves the host's cost out."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for launch in launches:
                with_scratch(launch.kernel[launch.grid], **launch.arguments)
        finally:
            graph.capture_end()
    # At its power limit the card slows whatever comes next, which would favour earlier candidates.
    time.sleep(0.002 * repeats)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
