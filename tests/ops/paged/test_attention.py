import re

import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg import ops
from opsreg.kernels import tables
from opsreg.testing import compiler_checks, registers, simulation
from opsreg.testing.trial import Trial

ROUTES = ["reference", "triton"]


def paged(sequences, page_size, first_needed=None):
    """Each of `sequences` [L, ...] in shuffled pages, where all that is not needed is NaN."""
    columns = max(map(len, sequences)) // page_size + 1
    order = torch.randperm(len(sequences) * columns, generator=torch.Generator().manual_seed(0))
    table = order.view(-1, columns).to(sequences[0].device)
    cache = sequences[0].new_full((table.numel(), page_size, *sequences[0].shape[1:]), torch.nan)
    for b, rows in enumerate(sequences):
        j = torch.arange(first_needed[b] if first_needed else 0, len(rows), device=rows.device)
        cache[table[b, j // page_size], j % page_size] = rows[j]
    return cache, table


def counts(queries, keys, device):
    return torch.tensor([0, *queries], device=device).cumsum(0), torch.tensor(keys, device=device)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("page_size", "causal", "window"), [(1, True, None), (16, True, (70, 0)), (64, False, (3, 9))]
)
def test_a_mixed_batch_is_sdpa_whatever_unused_slots_hold(
    route, routed, device, page_size, causal, window
):
    queries = 37, 20, 1, 3, 0  # Prefill, a chunk, decode, too few keys, and no query.
    keys = 37, 150, 600, 1, 5
    q, slopes = torch.randn(sum(queries), 4, 16, device=device), torch.rand(4, device=device) / 9
    k, v = ([torch.randn(n, 2, 16, device=device) for n in keys] for _ in range(2))
    left, right = window or (999, 999)
    first = [max(n - m - left, 0) for m, n in zip(queries, keys, strict=True)]
    (key_cache, table), (value_cache, _) = (paged(x, page_size, first) for x in (k, v))
    batch = *counts(queries, keys, device), table
    with routed(route):
        got = ops.paged_attention(
            q,
            key_cache,
            value_cache,
            *batch,
            causal=causal,
            window_size=window,
            alibi_slopes=slopes,
        )
    for out, *own in zip(got.split(queries), q.split(queries), k, v, strict=True):
        m, n = len(own[0]), len(own[1])
        behind = (torch.arange(n - m, n)[:, None] - torch.arange(n)).to(device)
        seen = (behind <= left) & (behind >= (0 if causal else -right))
        bias = (-slopes[:, None, None] * behind.abs()).masked_fill(~seen, -torch.inf)
        heads = (x.transpose(0, 1).double() for x in own)
        expected = F.scaled_dot_product_attention(*heads, bias.double(), enable_gqa=True)
        torch.testing.assert_close(out, expected.transpose(0, 1).nan_to_num().float())


@pytest.mark.parametrize("route", ROUTES)
def test_a_sink_is_one_more_key_whose_value_is_zero(route, routed, device):
    q, k, v, sinks = (torch.randn(s, device=device) for s in [(3, 2, 8), *[(700, 1, 8)] * 2, 2])
    (key_cache, table), (value_cache, _) = (paged([x], 16) for x in (k, v))
    batch = *counts([3], [700], device), table
    with routed(route):
        got = ops.paged_attention(q, key_cache, value_cache, *batch, sinks=sinks + 6)
    scores = torch.cat([q @ k[:, 0].T / 8**0.5, (sinks + 6).expand(3, 2)[..., None]], -1)
    torch.testing.assert_close(got, scores.softmax(-1)[..., :-1] @ v[:, 0])


@pytest.mark.parametrize("route", ROUTES)
def test_an_fp8_cache_rounds_once_and_is_read_exactly(route, routed, device):
    q, k, v = (torch.randn(n, 2, 16, device=device) for n in (3, 40, 40))
    k[0, 0, :3], slots = q.new_tensor([1e4, -1e4, 0.265625]), torch.arange(40, device=device)
    scales = {"k_scale": q.new_tensor([2**-6, 0.03]), "v_scale": q.new_tensor([0.02, 0.5])}
    caches = [q.new_full((3, 16, 2, 16), torch.nan).to(torch.float8_e4m3fn) for _ in "kv"]
    with routed(route):
        ops.paged_write(*caches, k, v, slots, **scales)
        got = ops.paged_attention(q, *caches, *counts([3], [40], device), slots[None, :3], **scales)
    stored = [x.flatten(0, 1)[:40].float() for x in caches]
    assert stored[0][0, 0, :3].tolist() == [448, -448, 16]  # 17 is a tie.
    read = [x * scale[:, None] for x, scale in zip(stored, scales.values(), strict=True)]
    torch.testing.assert_close(read[1], v, rtol=2**-4, atol=2**-10)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1).double() for x in (q, *read)))
    torch.testing.assert_close(got, expected.transpose(0, 1).float())


@pytest.fixture
def decode(device):
    caches = (torch.randn(40, 16, 1, 8, device=device) for _ in range(2))
    table = torch.arange(40, device=device)[None]
    return [torch.randn(1, 2, 8, device=device), *caches, *counts([1], [640], device), table]


def test_a_long_context_is_split_among_programs(on_kernels, decode):
    with on_kernels() as launches:
        got = ops.paged_attention(*decode)
    assert launches[0].arguments["splits"].programs == 3
    with opsreg.pin("reference"):
        torch.testing.assert_close(got, ops.paged_attention(*decode))


@pytest.mark.parametrize("columns", [40, 4])
@pytest.mark.parametrize("last", [1, 0, 2])
def test_bad_offsets_give_nan_whether_or_not_parts_are_joined(
    on_kernels, decode, device, columns, last
):
    q, *caches, _, _, table = decode
    offsets, lengths = counts([1, last - 1], [16 * columns, 0], device)
    with opsreg.checked(False), on_kernels() as launches:
        got = ops.paged_attention(q, *caches, offsets, lengths, table[:, :columns].repeat(2, 1))
    assert (launches[0].arguments["splits"].programs > 1) == (columns == 40)
    assert got.isfinite().all() if last == 1 else got.isnan().all()


@pytest.mark.parametrize("page", [-1, -7, 40, 2**31 - 1, 2**32 + 3, 2**60, -(2**60)])
def test_a_page_out_of_range_is_named_and_otherwise_read_as_zeros(on_kernels, decode, page):
    decode[-1][0, 5] = page
    with opsreg.checked(), pytest.raises(opsreg.ArgumentError, match=r"block_table\[0, 5\] is"):
        ops.paged_attention(*decode)
    with opsreg.checked(False):
        with on_kernels():
            got = ops.paged_attention(*decode)
        with opsreg.pin("reference"):
            torch.testing.assert_close(got, ops.paged_attention(*decode))


def test_one_graph_of_the_reference_serves_prefill_and_decode(traced, graphs, device):
    attention, cache = traced(ops.paged_attention, dynamic=True), torch.randn(9, 5, 1, 8).to(device)
    for queries in ((6, 1, 4), (1, 1, 1), (1, 0, 1, 0)):
        q = torch.randn(sum(queries), 2, 8, device=device)
        table = torch.randint(9, (len(queries), 7), device=device)
        args = q, cache, cache, *counts(queries, [30] * len(queries), device), table
        with opsreg.pin("reference"):
            torch.testing.assert_close(attention(*args), ops.paged_attention(*args))
    assert len(graphs) == 1


@pytest.mark.full
@pytest.mark.filterwarnings("error:the package needs")
def test_a_package_of_the_reference_serves_an_empty_batch(decode, tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, *tensors):
            return ops.paged_attention(*tensors)

    q, *caches, offsets, lengths, table = decode
    rows = {0: torch.export.Dim.AUTO}
    with opsreg.pin("reference"):
        path = opsreg.export.package(
            Attention(), decode, tmp_path / "model.pt2",
            dynamic_shapes=((rows, None, None, rows, rows, rows),),
        )  # fmt: skip
    served = opsreg.export.load(path)
    assert served(q[:0], *caches, offsets[:1], lengths[:0], table[:0]).shape == (0, 2, 8)


@pytest.mark.gpu
def test_no_later_size_of_batch_builds_a_kernel(decode, monkeypatch):
    import triton

    q, *caches, _, _, table = decode
    with opsreg.pin("triton"):
        ops.paged_attention(q, *caches, *counts([1], [9], "cuda"), table[:, :1])
        built = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_post_compile_hook", lambda **job: built.append(job)
        )
        for batch, new in ((1, 300), (16, 1), (333, 2)):
            integers = counts([new] * batch, [500] * batch, "cuda")
            ops.paged_attention(
                q.repeat(batch * new, 1, 1), *caches, *integers, table.repeat(batch, 1)
            )
    assert [job["fn"].name for job in built] == []


@pytest.mark.parametrize("route", ROUTES)
@torch.no_grad()
def test_mla_is_deepseeks_attention_with_its_projections_absorbed(route, routed, device):
    from transformers.models.deepseek_v3 import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    config = DeepseekV3Config(
        hidden_size=20, num_attention_heads=3, num_key_value_heads=3, q_lora_rank=None,
        rope_interleave=False, attn_implementation="eager", **sizes,
    )  # fmt: skip
    layer, x = deepseek.DeepseekV3Attention(config, 0).to(device), torch.randn(1, 21, 20).to(device)
    angles = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(
        x, torch.arange(21).to(device)[None]
    )
    expected = layer(x, angles, x.new_full((1, 1, 21, 21), -torch.inf).triu(1))[0][0]

    q, q_rope = layer.q_proj(x).view(1, 21, 3, 20).split([12, 8], dim=3)
    kv, k_rope = layer.kv_a_proj_with_mqa(x).split([24, 8], dim=2)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb(
        q_rope, k_rope[:, :, None], *angles, unsqueeze_dim=2
    )
    key_up, value_up = layer.kv_b_proj.weight.view(3, 22, 24).split([12, 10], dim=1)
    rows = torch.cat([layer.kv_a_layernorm(kv[0]), k_rope[0, :, 0]], dim=1)
    cache, table = paged([rows, rows[:9]], 4)
    asked = [17, 18, 19, 20, 8]  # Four queries of the whole, and one of a prefix.
    with routed(route):
        latent = ops.paged_mla(
            torch.einsum("thd,hdr->thr", q[0, asked], key_up), q_rope[0, asked],
            *cache.split([24, 8], dim=2), *counts([4, 1], [21, 9], device), table,
            softmax_scale=layer.scaling, causal=True,
        )  # fmt: skip
    got = layer.o_proj(torch.einsum("thr,hvr->thv", latent, value_up).flatten(1))
    torch.testing.assert_close(got, expected[asked])


@pytest.mark.parametrize("width", [128, 256])
def test_hoppers_whole_tiles_in_long_pages_load_through_descriptors(device, width):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90's table asks for them")
    q, *rows = (
        torch.randn(n, h, width).to(device, torch.half) for n, h in ((40, 4), (300, 2), (300, 2))
    )
    (key_cache, table), (value_cache, _) = (paged([x], 128) for x in rows)
    table[0, 1] = 2**31 - 1
    floats, batch = (q, key_cache, value_cache), (*counts([40], [300], device), table)
    watching = simulation.recorded() if device == "cuda" else simulation.simulated("sm90")
    with opsreg.checked(False):
        with opsreg.pin("triton"), watching as launches:
            got = ops.paged_attention(*floats, *batch, causal=True)
        with opsreg.pin("reference"):
            expected = [
                ops.paged_attention(*(x.to(dtype) for x in floats), *batch, causal=True)
                for dtype in (torch.half, torch.double)
            ]
    assert launches[0].arguments["TMA"]
    opsreg.testing.assert_accurate(got, *expected)


@pytest.mark.parametrize("sample", [1, 3, 5])
def test_the_loop_over_whole_tiles_is_accurate(sample, device):
    config = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 2, "programs_per_sm": 2}
    trial = Trial(ops.paged_attention, "triton", sample, torch.float32, device, on_triton=True)
    with tables.choosing(lambda *_: config | {"PEEL": 1, "TMA": 0}):
        trial.assert_accurate()


@pytest.mark.gpu
@pytest.mark.parametrize("sample", [1, 5])
@pytest.mark.parametrize("check", [compiler_checks.compiles, compiler_checks.packages])
def test_prefills_own_tiles_compile_and_package(check, sample):
    check(Trial(ops.paged_attention, "triton", sample, torch.bfloat16, "cuda", on_triton=True))


def test_more_pages_than_the_kernel_can_count_are_refused(decode):
    q, cache, _, *batch = decode
    vast = cache[:1].expand(2**31, -1, -1, -1)
    with pytest.raises(opsreg.ArgumentError, match="cache has 2,147,483,648 pages, but may"):
        ops.paged_attention(q, vast, vast, *batch)


@pytest.mark.parametrize("page", [16, 64])
def test_four_programs_of_decode_fit_a_multiprocessors_registers(page):
    q, cache = (torch.empty(shape).bfloat16() for shape in ((2, 32, 128), (9, page, 8, 128)))
    offsets, table = torch.arange(3).int(), torch.zeros(2, 4, dtype=torch.int32)
    with opsreg.pin("triton"), simulation.built_for("sm90") as binaries, opsreg.checked(False):
        ops.paged_attention(q, cache, cache, offsets, offsets[1:].clone(), table, causal=True)
    (sass,) = (registers.disassembly(x) for x in binaries if x.name == "attention_kernel")
    assert max(map(int, re.findall(r"\bR(\d+)", sass))) < 128
