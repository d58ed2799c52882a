"""The real server, on loopback."""

import copy
import json
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from tritonclient import http
from tritonclient.utils import InferenceServerException

import opsreg
from benchmarks.server import NAMES, Case, clients, inputs_of, served
from opsreg.export.server import repository
from opsreg.export.server.settings import Settings

pytestmark = [pytest.mark.xdist_group("packages"), pytest.mark.server]


def arrays(request):
    return {name: x.cpu().numpy() for name, x in zip(NAMES, request, strict=True)}


def ask(ports, request):
    client = http.InferenceServerClient(f"127.0.0.1:{ports.http}")
    return torch.tensor(client.infer("ranker", inputs_of(http, request)).as_numpy("output")[0])


def metric(ports, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{ports.metrics}/metrics") as page:
        return float(re.search(rf"(?m)^{name}{{.*}} (\S+)", page.read().decode())[1])


def wait_for(ports, name, value):
    for _ in range(300):
        if metric(ports, name) == value:
            return
        time.sleep(0.1)
    pytest.fail(f"{name} is {metric(ports, name)}, and not {value}")


@pytest.fixture(scope="module")
def server(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd") / "a folder; $(false)"
    settings = Settings(max_request_bytes=100_000, deltas=str(folder.parent))
    repository.write(built[1], folder, None, settings)
    with served(folder) as (ports, process):
        yield ports, process, folder.parent


def test_each_of_32_clients_gets_the_reply_to_its_own_request(server, built, ranking):
    cases, ports = [], server[0]
    for n in range(50):
        request = ranking(torch.randint(12, (n % 3 + 1,)).tolist())
        given, expected = arrays(request), built[0](*request).detach().cpu().numpy()
        if n % 10 == 0:
            given[expected := NAMES[n // 10]] = numpy.append(given[NAMES[n // 10]][1:], 999)
        cases.append(Case(given, expected))
    times, errors = clients(32, ports.grpc, "ranker", cases, now := time.time(), now + 2).T
    assert len(times) >= 32
    assert errors.max() < 1e-4
    assert metric(ports, "nv_inference_exec_count") < len(times) / 2
    assert metric(ports, "opsreg_joins_requests") == 1
    assert metric(ports, "nv_inference_request_summary_us") > 0


def test_a_bad_request_gets_400_with_its_inputs_name(server, ranking):
    good = arrays(ranking([4, 6]))
    for name, x in [
        ("item_ids", good["item_ids"].astype("int32")),
        ("item_ids", good["item_ids"] + 50),
        ("item_ids", good["item_ids"].repeat(2000)),
        ("lengths", good["lengths"] + 1),
        ("lengths", good["lengths"][None]),
        ("action_ids", good["action_ids"][1:]),
        ("candidate_ids", None),
    ]:
        with pytest.raises(InferenceServerException, match=rf"^\[400\].*{name}"):
            ask(server[0], {k: x for k, x in (good | {name: x}).items() if x is not None})
    assert ask(server[0], arrays(ranking([0]))).shape == (1, 1)


def test_it_is_healthy_only_on_loopback_and_lets_no_client_steer_it(server):
    ports, process, _ = server
    [child] = psutil.Process(process.pid).children()
    listening = {x.laddr for x in child.net_connections() if x.status == "LISTEN"}
    assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} == {
        ("127.0.0.1", port) for port in ports
    }
    [region] = {x.path for x in child.memory_maps() if x.path.startswith("/dev/shm/opsreg-")}
    assert Path(region).stat().st_mode & 0o777 == 0o600
    assert http.InferenceServerClient(f"127.0.0.1:{ports.http}").is_server_ready()
    for call in ("logging", "trace/setting", "systemsharedmemory/status", "repository/index"):
        body = None if call.startswith("system") else b"{}"
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"http://127.0.0.1:{ports.http}/v2/{call}", body)


def test_deltas_are_taken_while_it_serves(server, built, ranking):
    (ports, _, folder), model, request = server, copy.deepcopy(built[0]), ranking([4, 6])
    writer = opsreg.export.DeltaWriter(model)
    (folder / "junk.delta").write_text("junk")
    wait_for(ports, "opsreg_stuck_deltas", 1)
    for count, name in enumerate(["b.delta", "a.delta"], start=1):
        model.items.weight.data.normal_()
        writer.write(folder / name)
        wait_for(ports, "opsreg_weights_version", count)
        torch.testing.assert_close(ask(ports, arrays(request)), model(*request).cpu())


def test_the_server_ends_when_its_model_dies(server):
    process = server[1]
    psutil.Process(process.pid).children()[0].children()[0].kill()
    assert process.wait(30) == 2


def test_a_repository_replaces_only_what_it_wrote(built, tmp_path):
    model = repository.write(built[1], tmp_path, None, Settings())
    repository.write(built[1], tmp_path, None, Settings(max_batch=3))
    assert "max_batch_size: 3\n" in (model / "config.pbtxt").read_text()
    assert [*tmp_path.iterdir()] == [model]
    (model / "notes").touch()
    with pytest.raises(opsreg.ArgumentError, match="holds files of its own"):
        repository.write(built[1], tmp_path, None, Settings())
    with pytest.raises(opsreg.ArgumentError, match="must have only letters"):
        repository.write(built[1], tmp_path, "../a b", Settings())
    (model / "1/opsreg.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(opsreg.PackageError, match="has format 2, but this opsreg reads up to 1"):
        Settings.read(Path(model, "1"))


class Kinds(torch.nn.Module):
    def forward(self, x, half, keep, factor, offsets):
        rows = (x * half * factor).masked_fill(~keep[:, None], 0)
        sums = opsreg.ops.jagged_to_padded(rows, offsets, 4).sum(1)
        return {"sums": sums, "total": sums.float().sum(), "positive": sums > 0}


@pytest.mark.full
def test_every_kind_of_tensor_crosses(tmp_path):
    given = torch.randn(5, 2).bfloat16(), torch.ones(5, 1).half(), torch.rand(5) < 0.7
    given += torch.tensor(2.0), torch.tensor([0, 2, 5], dtype=torch.int32)
    rows = {0: torch.export.Dim("rows")}
    path = tmp_path / "kinds.pt2"
    opsreg.export.package(Kinds(), given, path, dynamic_shapes=(rows, rows, rows, None, None))
    sent = given[0].float(), *given[1:3], given[3][None], given[4]
    request = dict(
        zip(["x", "half", "keep", "factor", "offsets"], map(numpy.asarray, sent), strict=True)
    )
    with served(path) as (ports, process):
        started = psutil.Process(process.pid).children(recursive=True)
        client = http.InferenceServerClient(f"127.0.0.1:{ports.http}")
        reply = client.infer("kinds", inputs_of(http, request))
    assert (process.returncode, psutil.wait_procs(started, 10)[1]) == (0, [])
    for name, x in Kinds()(*given).items():
        torch.testing.assert_close(torch.tensor(reply.as_numpy(name)).view(x.shape), x)
