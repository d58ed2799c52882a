"""Runs the server that the wheel `nvidia-pytriton` holds."""

import importlib.util
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from opsreg.errors import ArgumentError, PackageError
from opsreg.export.server.repository import NAME

_CLOSED = "shared-memory,model-repository,trace,logging:key=no\nkey"
"""Those calls can read the server's memory, or write its files. No header can hold this key."""


class Address(NamedTuple):
    host: str
    http: int
    grpc: int
    metrics: int


def home() -> Path:
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise PackageError("serving needs NVIDIA's server; pip install 'opsreg[serve]'")
    return Path(spec.origin).with_name("tritonserver")


def run(repository: Path, address: Address) -> int:
    """Until a signal stops it. Gives its exit status."""
    server, environment = home(), _environment()
    models = [x for x in sorted(repository.iterdir()) if x.is_dir() and not x.name.startswith(".")]
    if not any((model / "config.pbtxt").is_file() for model in models):
        raise ArgumentError(f"{repository} holds no model; make one with opsreg repository")
    if odd := [model for model in models if not NAME.fullmatch(model.name)]:
        raise ArgumentError(f"{odd[0]} must have only letters, digits, _, . and - in its name")
    stub = server / "python_backend_stubs" / sysconfig.get_python_version()
    if not stub.is_dir():
        raise PackageError(f"nvidia-pytriton has no backend for Python {stub.name}")
    # The server puts these paths into a shell command, so it gets links with plain names.
    with tempfile.TemporaryDirectory(prefix="opsreg-") as scratch:
        backend = [*(server / "backends/python").glob("*triton*"), *stub.glob("*stub")]
        for folder, members in ("models", models), ("backends/python", backend):
            Path(scratch, folder).mkdir(parents=True)
            for member in members:
                Path(scratch, folder, member.name).symlink_to(member.resolve())
        command = [str(server / "bin/tritonserver"), *_options(scratch, address)]
        regions = partial(Path("/dev/shm").glob, f"{Path(scratch).name}*")
        try:
            return _watched(subprocess.Popen(command, env=environment), regions)
        finally:  # A backend that was killed leaves them.
            for region in regions():
                region.unlink(missing_ok=True)


def _watched(server: subprocess.Popen[bytes], regions: Callable[[], Iterable[Path]]) -> int:
    """The server would outlive a model's process, and go on saying that it is ready."""
    import psutil

    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    children, dead = list[psutil.Process](), set[int]()
    try:
        while server.poll() is None and not stopping.wait(0.5):
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                for region in regions():  # Requests cross in these, which it lets every user read.
                    region.chmod(0o600)
                children = psutil.Process(server.pid).children() or children
                before, dead = dead, {x.pid for x in children if x.status() == psutil.STATUS_ZOMBIE}
                if dead & before:
                    raise PackageError("a model's process has died, so the server was stopped")
        server.terminate()
        status = server.wait()
        return 0 if stopping.is_set() else status
    finally:  # If a client stays connected, the server gives up and leaves its models running.
        server.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def _options(scratch: str, address: Address) -> list[str]:
    options = {"model-repository": f"{scratch}/models", "backend-directory": f"{scratch}/backends"}
    for kind in ("http", "grpc", "metrics"):
        is_bracketed = kind == "grpc" and ":" in address.host
        options[f"{kind}-address"] = f"[{address.host}]" if is_bracketed else address.host
        options[f"{kind}-port"] = str(getattr(address, kind))
    options |= dict.fromkeys(("http-restricted-api", "grpc-restricted-protocol"), _CLOSED)
    options |= {"metrics-config": "summary_latencies=true", "allow-gpu-metrics": "false"}
    options["exit-timeout-secs"] = "5"
    options["backend-config"] = f"python,shm-region-prefix-name={Path(scratch).name}"
    return ["--disable-auto-complete-config", *(f"--{name}={x}" for name, x in options.items())]


def _environment() -> dict[str, str]:
    """The backend embeds Python, and finds this environment by the first `python3` on the path."""
    folder = sysconfig.get_config_var("LIBDIR")
    library = Path(folder, f"libpython{sysconfig.get_python_version()}.so.1.0")
    if not library.exists():
        raise PackageError(f"the server needs {library}; install this Python's shared library")
    leading = {"PATH": str(Path(sys.executable).parent), "LD_LIBRARY_PATH": folder}
    paths = {n: os.pathsep.join(filter(None, [x, os.environ.get(n)])) for n, x in leading.items()}
    return {**os.environ, **paths}
