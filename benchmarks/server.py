"""Times a ranker behind NVIDIA's server, with requests joined and one at a time.

32 clients each send a request as soon as they have the last one's reply, by gRPC. A tenth of the
requests are bad. Every reply is compared with the model's for that request alone.
"""

import argparse
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

CLIENTS, ITEMS, LONGEST, CANDIDATES = 32, 100_000, 256, 32
NAMES = "item_ids", "action_ids", "lengths", "candidate_ids", "num_candidates"


class Case(NamedTuple):
    request: dict[str, Any]
    expected: Any
    """The output, or for a bad request the input that its error must name."""


class Ports(NamedTuple):
    http: int
    grpc: int
    metrics: int


@contextmanager
def served(source: Path, *options: Any, log: Any = None) -> Iterator[tuple[Ports, Any]]:
    """`opsreg serve` on free ports, from when it is ready."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in Ports._fields]
    ports = Ports(*(x.getsockname()[1] for x in sockets))
    for x in sockets:
        x.close()
    flags = [f"--{kind}-port={port}" for kind, port in ports._asdict().items()]
    command = [sys.executable, "-m", "opsreg", "serve", source, *flags, *options]
    with subprocess.Popen([*map(str, command)], stdout=log, stderr=log) as server:
        try:
            while not _is_ready(ports):
                if server.poll() is not None:
                    raise RuntimeError(f"the server ended with status {server.returncode}")
                time.sleep(0.2)
            yield ports, server
        finally:
            server.terminate()


def _is_ready(ports: Ports) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", ports.metrics)):
        return True
    return False


def inputs_of(library: Any, request: dict[str, Any]) -> list[Any]:
    kinds = ((name, x[None], np_to_triton_dtype(x.dtype)) for name, x in request.items())
    return [library.InferInput(n, x.shape, kind).set_data_from_numpy(x) for n, x, kind in kinds]


def _client(
    port: int, name: str, cases: Sequence[Case], start: float, end: float
) -> list[tuple[float, float]]:
    """Each request's seconds, and its error: absolute, or infinite for a wrong kind of reply."""
    client, found = grpc.InferenceServerClient(f"127.0.0.1:{port}"), []
    prepared = [(inputs_of(grpc, case.request), case.expected) for case in cases]
    draw = numpy.random.default_rng()
    while (before := time.time()) < end:
        inputs, expected = prepared[draw.integers(len(prepared))]
        try:
            reply = client.infer(name, inputs).as_numpy("output")[0]
        except InferenceServerException as error:
            reply = error
        seconds = time.time() - before
        if isinstance(expected, str):
            is_named = "INVALID_ARGUMENT" in str(reply) and expected in str(reply)
            off = 0.0 if is_named else numpy.inf
        elif isinstance(reply, Exception) or reply.shape != expected.shape:
            off = numpy.inf
        else:
            off = float(numpy.nan_to_num(abs(reply - expected).max(), nan=numpy.inf))
        found.append((seconds if before >= start else numpy.nan, off))
    return found


def clients(count: int, *job: Any) -> Any:
    with ThreadPoolExecutor(count) as pool:
        return numpy.concatenate([*pool.map(lambda _: _client(*job), range(count))])


def ranker(path: Path) -> list[Case]:
    """Packages eight layers of width 512, and gives requests of one user with their replies."""
    import torch  # The clients' processes do without it.

    import opsreg

    on_gpu, Dim = torch.cuda.is_available(), torch.export.Dim
    head, layers, kind = (128, 8, ("cuda", torch.bfloat16)) if on_gpu else (8, 1, ("cpu", None))
    sizes = {"width": 4 * head, "heads": 4, "qk_width": head, "v_width": head, "divisor": LONGEST}
    torch.manual_seed(0)
    model = opsreg.nn.HSTURanker(
        opsreg.nn.HSTUConfig.meta_production(**sizes), layers=layers, items=ITEMS, actions=8,
        max_len=2 * LONGEST + CANDIDATES,
    ).to(*kind).eval()  # fmt: skip

    def request(users: int) -> tuple[Any, ...]:
        lengths, counts = (torch.randint(1, n + 1, (users,)) for n in (LONGEST, CANDIDATES))
        items, shown = (torch.randint(ITEMS, (int(n.sum()),)) for n in (lengths, counts))
        return tuple(x.to(kind[0]) for x in (items, items % 8, lengths, shown, counts))

    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = events, events, users, {0: Dim("candidates")}, users
    opsreg.export.package(model, request(8), path, dynamic_shapes=shapes)
    cases = []
    for n in range(200):
        with torch.no_grad():
            expected: Any = model(*(given := request(1))).cpu().numpy()
        arrays = {name: x.cpu().numpy() for name, x in zip(NAMES, given, strict=True)}
        if n % 10 == 0:
            arrays[expected := NAMES[n // 10 % len(NAMES)]][-1] += ITEMS
        cases.append(Case(arrays, expected))
    return cases


def measure(port: int, name: str, cases: list[Case], seconds: float = 5) -> str:
    processes = min(multiprocessing.cpu_count() // 2, 8)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(time.sleep, [1] * processes))
        job = CLIENTS // processes, port, name, cases, (start := time.time() + 2), start + seconds
        found = [pool.submit(clients, *job) for _ in range(processes)]
        times, errors = numpy.concatenate([future.result() for future in found]).T
    p50, p99 = 1e3 * numpy.nanpercentile(times, [50, 99])
    rate = numpy.isfinite(times).sum() / seconds
    spread = numpy.concatenate([x for _, x in cases if not isinstance(x, str)]).std()
    off = f"off by at most {errors.max() / spread:.2g} of the logits' deviation"
    return f"{rate:,.0f} a second, p50 {p50:.1f} ms, p99 {p99:.1f} ms, {off}"


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.server", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = ranker(path := Path(folder, "model.pt2"))
        for name, most in ("one at a time", 1), ("joined", 64):
            with served(path, f"--max-batch={most}", log=subprocess.DEVNULL) as (ports, _):
                print(f"{name}: {measure(ports.grpc, 'model', cases)}", flush=True)


if __name__ == "__main__":
    main()
