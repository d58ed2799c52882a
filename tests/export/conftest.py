"""Building a package takes about a minute, so the quick tests share the ranker's."""

import json
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch.export import Dim

import opsreg
from opsreg.export import package
from opsreg.nn import HSTUConfig, HSTURanker

NAMES = "item_ids", "action_ids", "lengths", "candidate_ids", "num_candidates"


@pytest.fixture(scope="session")
def ranking(device):
    """Makes a request from its histories' lengths."""

    def request(lengths):
        lengths = torch.tensor(lengths, dtype=torch.int64)
        counts = lengths % 3 + 1
        items, candidates = (torch.randint(50, (int(n.sum()),)) for n in (lengths, counts))
        return tuple(x.to(device) for x in (items, items % 3, lengths, candidates, counts))

    return request


@pytest.fixture(scope="session")
def built(tmp_path_factory, device, ranking):
    torch.manual_seed(0)
    config = HSTUConfig.nvidia(width=16, heads=2, qk_width=8, v_width=8, divisor=30, dropout=0.5)
    model = HSTURanker(config, layers=1, items=50, actions=3, max_len=30).to(device)
    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = (events, events, users, {0: Dim("candidates")}, users)
    path = tmp_path_factory.mktemp("package") / "ranker.pt2"
    with opsreg.pin("triton" if device == "cuda" else "reference"):
        package(model, ranking([4, 9, 2]), path, dynamic_shapes=shapes)
    assert model.training
    assert list(path.parent.iterdir()) == [path]
    return model.eval(), path


@pytest.fixture(scope="session")
def malformed(ranking):
    """Requests that a file can hold, each wrong in one way."""
    items, actions, lengths, candidates, counts = good = ranking([4, 6])

    def but(at, x):
        return (*good[:at], x, *good[at + 1 :])

    def holding(x, at, value):
        x = x.clone()
        x[at] = value
        return x

    many = ranking([12] * 400)
    return [
        but(0, items.int()),
        but(0, items[None]),
        but(0, items[1:]),
        ranking([1] * 513),
        but(0, holding(items, 7, 50)),
        but(1, holding(actions, 2, -1)),
        (holding(many[0], 4321, 2**40), *many[1:]),
        but(3, holding(candidates, 0, 99)),
        but(2, lengths.new_tensor([11, -1])),
        but(2, lengths.new_tensor([4, 7])),
        but(4, counts + 1),
        ranking([3, 15]),
    ]


@pytest.fixture
def rewritten(built, tmp_path):
    """Copies the package with a valid zip around other fields, or around other weights."""

    def copy(fields, flip=False):
        path = tmp_path / "other.pt2"
        with zipfile.ZipFile(built[1]) as source, zipfile.ZipFile(path, "w") as target:
            for name in source.namelist():
                content = source.read(name)
                if name.endswith("opsreg.json") and fields:
                    content = json.dumps(json.loads(content) | fields)
                elif name.endswith(".so") and flip:
                    content = content[:-1] + bytes([content[-1] ^ 1])
                target.writestr(name, content)
        return path

    return copy


@pytest.fixture
def unloadable(built, rewritten, tmp_path):
    """Yields files, each with the words that must refuse it."""

    def files():
        yield rewritten({"format": 99}), "has format 99, but this opsreg reads up to 4; upgrade"
        yield rewritten({"torch_version": "2.1.0"}), "was built for torch 2.1.0, but this is torch"
        yield rewritten({"gpu": "sm12"}), "was built for an sm12 GPU"
        yield rewritten({"processor": "sparc"}), "was built for sparc"
        yield rewritten({"inputs": 3}), "is damaged"
        yield rewritten({"format": 1}), "is damaged|was altered"
        yield rewritten({"rules": []}), "was altered"
        yield rewritten({}, flip=True), "was altered"
        whole, path = built[1].read_bytes(), tmp_path / "bad.pt2"
        for end in (5000, len(whole) - 1):
            path.write_bytes(whole[:end])
            yield path, "it is truncated"
        middle = len(whole) // 2
        path.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
        yield path, "is damaged|was altered"
        for content in (b"", b"some text"):
            path.write_bytes(content)
            yield path, "is no package"
        torch.save({}, path)
        yield path, "was not written by opsreg"
        yield tmp_path / "absent.pt2", "cannot be read: No such file"
        yield tmp_path, "cannot be read: Is a directory"

    return files()


@pytest.fixture(scope="session")
def program(tmp_path_factory, python):
    folder = tmp_path_factory.mktemp("a runner")
    python(["-m", "opsreg", "runner", folder])
    return folder / "opsreg_run"


@pytest.fixture
def run(program, tmp_path):
    def call(path, inputs, *options, status=0, outputs="out.safetensors"):
        if isinstance(inputs, bytes):
            (tmp_path / "in.safetensors").write_bytes(inputs)
        else:
            named = inputs if isinstance(inputs, dict) else dict(zip(NAMES, inputs, strict=True))
            save_file({k: x.cpu().clone() for k, x in named.items()}, tmp_path / "in.safetensors")
        command = [program, path, "in.safetensors", outputs, *(options or ("--repeat", "0"))]
        done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr.removeprefix("error: ").strip() if status else done.stdout

    return call
