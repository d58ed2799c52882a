import contextlib
import gc
import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import pytest
import torch

import opsreg
from opsreg._torch import backends
from opsreg.declare import OPS
from opsreg.launching import replay
from opsreg.registry.entry import ENTRIES
from opsreg.testing import simulation

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ["XDG_CONFIG_HOME"] = os.devnull  # Keeps the developer's own tuning table out.
os.environ.pop("OPSREG_TUNING", None)

# Inductor would compile a probe for each instruction set, and optimise a package's wrapper.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")

gc.set_threshold(50_000, 20, 100)  # Collecting would take a tenth of the time of tracing.

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests and every sample too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("server") and not importlib.util.find_spec("pytriton"):
            item.add_marker(pytest.mark.skip(reason="needs nvidia-pytriton"))
        if item.get_closest_marker("hopper") and not (
            torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
        ):
            item.add_marker(pytest.mark.skip(reason="needs Hopper"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    replay.forget()  # A test may patch what a launcher reads.


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


_numbers = itertools.count()


@pytest.fixture
def name():
    """A fresh op name. Whatever the test declares is forgotten afterwards."""
    before = [(registry, dict(registry)) for registry in (ENTRIES, OPS)]
    yield f"test{next(_numbers)}::op"
    for registry, known in before:
        registry.clear()
        registry.update(known)


@pytest.fixture
def graphs():
    return []


@pytest.fixture
def traced(graphs):
    """`torch.compile` up to Inductor, with what it would get listed in `graphs`."""
    torch.compiler.reset()
    backend = backends.collecting(graphs)
    return lambda function, **options: torch.compile(
        function, fullgraph=True, backend=backend, **options
    )


@pytest.fixture(scope="session")
def python(root):
    """Runs code, or a list of arguments, in a fresh interpreter that finds this checkout."""

    def run(code, *, cwd=None, status=0, finding=root, **variables):
        command = ["-c", textwrap.dedent(code)] if isinstance(code, str) else map(str, code)
        paths = finding, root / "tests/startup", os.environ.get("PYTHONPATH")
        path = os.pathsep.join(map(str, filter(None, paths)))
        environment = os.environ | {"PYTHONPATH": path, "COLUMNS": "100"} | variables
        done = subprocess.run(
            [sys.executable, *command], cwd=cwd, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def on_kernels(device):
    """A block whose ops all take their Triton kernels, on the GPU or else in the interpreter."""

    @contextlib.contextmanager
    def block():
        watch = simulation.recorded if device == "cuda" else simulation.interpreted
        with opsreg.pin("triton"), watch() as launches:
            yield launches
        assert launches

    return block


@pytest.fixture(scope="session")
def routed(on_kernels):
    return lambda route: on_kernels() if route == "triton" else opsreg.pin(route)
