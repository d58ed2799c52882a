"""Meta's own `DlrmHSTU`, where its package, TorchRec and FBGEMM can be imported."""

import pytest
import torch

import opsreg

torchrec = pytest.importorskip("torchrec")
dlrm = pytest.importorskip("generative_recommenders.modules.dlrm_hstu")
HISTORY = ["item", "time", "action", "watch"]
CANDIDATE = [f"next_{name}" for name in HISTORY]


def model_on(device, *, inference):
    opsreg.compat.meta.install()
    kinds = dlrm.MultitaskTaskType.BINARY_CLASSIFICATION, dlrm.MultitaskTaskType.REGRESSION
    config = dlrm.DlrmHSTUConfig(
        hstu_num_heads=2, hstu_attn_linear_dim=16, hstu_attn_qk_dim=16, hstu_attn_num_layers=2,
        hstu_embedding_table_dim=16, hstu_transducer_embedding_dim=32, hstu_group_norm=True,
        hstu_input_dropout_ratio=0, hstu_linear_dropout_rate=0, action_weights=[1, 2, 4],
        contextual_feature_to_max_length={"user": 1},
        contextual_feature_to_min_uih_length={"user": 3},
        multitask_configs=[dlrm.TaskConfig(kind.name, 1, kind) for kind in kinds],
        user_embedding_feature_names=["item", "user"], item_embedding_feature_names=["next_item"],
        uih_post_id_feature_name="item", uih_action_time_feature_name="time",
        uih_weight_feature_name="action", candidates_querytime_feature_name="next_time",
        candidates_weight_feature_name="next_action",
        candidates_watchtime_feature_name="next_watch",
        merge_uih_candidate_feature_mapping=list(zip(HISTORY, CANDIDATE, strict=True)),
    )  # fmt: skip
    tables = {
        names[0]: torchrec.EmbeddingConfig(8, 16, names[0], feature_names=names)
        for names in (["item", "next_item"], ["user"])
    }
    model = dlrm.DlrmHSTU(config, tables, inference, bf16_training=False)
    for table in model._embedding_collection.to_empty(device=device).parameters():
        torch.nn.init.normal_(table)
    return model.to(device).train(not inference)


def batch(events, candidates, device):
    def features(keys, lengths, now):
        each = [[1] * len(lengths) if key == "user" else lengths for key in keys]
        values = [
            now + 3 * torch.arange(sum(own)) if "time" in key else torch.randint(8, (sum(own),))
            for key, own in zip(keys, each, strict=True)
        ]
        flat = torch.cat(values), torch.tensor(each).flatten()
        return torchrec.KeyedJaggedTensor(keys, flat[0].to(device), lengths=flat[1].to(device))

    return features([*HISTORY, "user"], events, 0), features(CANDIDATE, candidates, 1000)


def test_it_has_the_outputs_and_gradients_of_metas_pytorch(device):
    model, given = model_on(device, inference=False), batch([9, 2, 30], [3, 1, 4], device)

    def results(kernel):
        model.set_hammer_kernel(kernel)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            users, _, losses, predictions, *_ = model(*given)
        ran = "opsreg::hstu_attention_layer" in {event.name for event in profile.events()}
        assert ran == (kernel.name == "TRITON")
        loss, leaves = sum(losses.values()), [*model.parameters()]
        return users, predictions, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    got, expected = map(results, (dlrm.HammerKernel.TRITON, dlrm.HammerKernel.PYTORCH))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_it_packages_for_any_batch(device, tmp_path):
    model, example = model_on(device, inference=True), batch([9, 2, 30], [3, 1, 4], device)
    shapes = torch.export.ShapesCollection()
    for features in example:
        shapes[features.values()] = shapes[features.lengths()] = {0: torch.export.Dim.AUTO}
    path = opsreg.export.package(model, example, tmp_path / "dlrm.pt2", dynamic_shapes=shapes)
    given = batch([5, 20, 1, 7], [2, 2, 6, 1], device)
    with torch.no_grad():
        torch.testing.assert_close(model(*given)[3], opsreg.export.load(path)(*given)[3])
