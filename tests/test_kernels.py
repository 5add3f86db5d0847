"""The fused CPU kernels equal FBGEMM's and torch's own, and one switch puts them to use."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from clickrank.jobs.train import train
from clickrank.models.attention import Attention
from clickrank.models.catalogue import spec_of
from clickrank.models.cpu import attention, hidden, linear, silu, tables, unpack
from clickrank.models.cpu.tables import FusedTables
from clickrank.models.head import IdSequence
from clickrank.models.layers import MLP
from clickrank.models.network import Penalty
from clickrank.models.norms import RankShare, share_batch
from clickrank.models.settings import ModelSettings
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.loading.reader import Reader
from clickrank.pipeline.training import kernels
from clickrank.pipeline.training import model as model_module
from clickrank.pipeline.training.builder import build_layout
from clickrank.pipeline.training.sharding import Sharder
from clickrank.pipeline.training.torchrec_internals import host_tables
from tests.support import services
from tests.support.data import collator_of, job_of
from tests.support.logs import MODELS, make_log, small
from tests.support.runs import assert_same_tensors
from tests.test_models import build, call


@pytest.fixture(autouse=True, scope="module")
def several_threads():
    """The kernels divide their work among torch's threads, of which a test worker has only one."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


def fbgemm(rows, width, features, **changes):
    specs = [(count, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for count in rows]
    options = (
        Sharder(small("log", "out", train__embedding_learning_rate=0.1)).fused_params | changes
    )
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, features, **options)
    torch.manual_seed(0)
    module.weights_host.data.normal_()
    return module


@pytest.mark.parametrize("width", [8, 132])
@given(
    st.lists(st.integers(1, 300) | st.just(5000), min_size=1, max_size=4),
    st.integers(1, 600),
    st.integers(0, 5),
    st.booleans(),
    st.sampled_from([8, 8192]),
)
def test_lookup_and_adagrad_equal_fbgemms(width, rows, batch, longest, weighted, task):
    draw, features = np.random.default_rng(batch), [0, *range(len(rows))]
    theirs, ours = fbgemm(rows, width, features), fbgemm(rows, width, features)
    ours.forward = FusedTables(host_tables(ours))
    for _ in range(2):
        lengths = draw.integers(longest + 1, size=(len(features), batch))
        ids = [
            draw.integers(rows[table], size=n.sum())
            for table, n in zip(features, lengths, strict=True)
        ]
        ids, offsets = torch.tensor(np.concatenate(ids)), torch.tensor([0, *lengths.cumsum()])
        weights, grad = (
            torch.rand(len(ids)) if weighted else None,
            torch.rand(batch, len(features) * width),
        )
        pooled = [module(ids, offsets, weights) for module in (theirs, ours)]
        torch.testing.assert_close(*pooled)
        with patch.object(tables, "LOOKUPS_A_TASK", task):
            torch.autograd.backward(pooled, [grad, grad])
    torch.testing.assert_close(ours.weights_host, theirs.weights_host)
    torch.testing.assert_close(ours.momentum1_host, theirs.momentum1_host, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("row", [5, -1])
def test_a_row_out_of_range_is_an_error(fused, row):
    module = fbgemm([5], 8, [0])
    with pytest.raises((IndexError, RuntimeError)):
        (FusedTables(host_tables(module)) if fused else module)(
            torch.tensor([1, row]), torch.tensor([0, 2])
        )


@pytest.mark.parametrize(
    ("change", "assumed"),
    [
        ({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}, "exact Adagrad"),
        ({"optimizer": EmbOptimType.EXACT_SGD}, "exact Adagrad"),
        ({"pooling_mode": PoolingMode.MEAN}, "sum pooling"),
        ({"weight_decay": 0.1}, "no weight decay"),
        ({"gradient_clipping": True}, "no clipping"),
    ],
    ids=str,
)
def test_the_table_kernels_refuse_a_module_that_they_would_corrupt(change, assumed):
    with pytest.raises(RuntimeError, match=assumed):
        host_tables(fbgemm([5], 8, [0], **change))


def test_another_version_of_torchrec_is_refused(log, tmp_path):
    with (
        patch.object(torchrec, "__version__", "1.9.0"),
        pytest.raises(UserError, match=r"TorchRec is at 1\.9\.0.*only with 1\.8"),
    ):
        train(small(log, tmp_path))


@pytest.mark.parametrize(
    ("variant", "compiled_for", "bf16"),
    [({"name": name}, name, False) for name in ("lr", "fm", "ffm")]
    + [({"name": "deepfm"}, "deepfm", True), ({"first_order": False}, "dcn_v2", False)]
    # A head may read terms that the catalogue does not list for it, as a user's own head does.
    + [({"name": "deepfm"}, "mine:Head", False), ({"name": "deepfm"}, "fm", False)],
    ids=str,
)
def test_fused_unpacking_equals_torch(variant, compiled_for, bf16):
    m = build(variant, [6] * 3)
    network, results = m.network.float(), []
    pooled = torch.randn(50, m.layout.width, requires_grad=True)
    numbers, pull = torch.randn(50, 3), torch.randn(50)
    penalty = Penalty(torch.rand(50, 3), 3.0, 0.7)
    for _ in range(2):
        with torch.autocast("cpu", enabled=bf16):
            logits, cost = call(network, pooled, numbers, penalty)
        inputs = [pooled, *network.parameters()]
        results.append((logits, torch.autograd.grad(logits @ pull + cost, inputs)))
        unpack.fuse_unpack(network, m.layout, spec_of(compiled_for))
    assert isinstance(network.unpack, unpack.FusedUnpack)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_fused_penalty_reaches_the_tables_though_the_head_reads_no_fused_term():
    m, gradients = build({"name": "fm"}, [6] * 3), []
    m.head.forward = lambda inputs: (inputs.pooled["0"] * inputs.pooled["2"]).sum(1)
    pooled, penalty = torch.randn(9, m.layout.width), Penalty(torch.rand(9, 3), 3.0, 0.7)
    for _ in range(2):
        given = pooled.clone().requires_grad_()
        logits, cost = call(m.network.float(), given, torch.zeros(9, 3), penalty)
        gradients += torch.autograd.grad(logits.sum() + 2 * cost, given)
        unpack.fuse_unpack(m.network, m.layout, spec_of("mine:Head"))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("cpu", "instructions", "bf16", "used"),
    [
        ("AMD EPYC", "AVX512", False, True),
        ("AMD EPYC", "AVX512", True, False),
        ("AMD EPYC", "AVX2", False, False),
        ("Intel Xeon 2.00GHz", "AVX512", False, False),
    ],
)
def test_onednn_products_equal_torchs_and_are_used_only_where_they_gain(
    cpu, instructions, bf16, used
):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(300, 200), torch.randn(400, 300, requires_grad=True)
    with (
        patch("torch.cpu.get_capabilities", lambda: {"cpu_name": cpu}),
        patch("torch.backends.cpu.get_cpu_capability", lambda: instructions),
    ):
        linear.use_onednn(layer)
    with torch.autocast("cpu", enabled=bf16):
        outputs = [layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)]
    assert ("OneDnn" in type(outputs[0].grad_fn).__name__) == used
    results = [(y, torch.autograd.grad((y * y).sum(), [x, *layer.parameters()])) for y in outputs]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@settings(max_examples=30)
@given(
    st.sampled_from([2, 8]),
    st.integers(4, 70),
    st.integers(1, 21),
    st.sampled_from([0, 0.3]),
    st.sampled_from([0.1, 30]),
)
def test_fused_hidden_layers_equal_torchs(slices, rows, width, dropout, spread):
    torch.manual_seed(0)
    given = ModelSettings(mlp=[width], batch_norm=True, norm_slices=slices, dropout=dropout)
    x, pull, found = torch.randn(slices * rows, 3), torch.randn(slices * rows, width), []
    mlps = [mlp := MLP(3, given), copy.deepcopy(mlp).double()]
    hidden.fuse_hidden_layers(mlps[0])
    for mlp in mlps:
        share_batch(mlp, RankShare(len(x)))
        nn.init.constant_((norm := mlp.norms[0]).weight, spread)
        torch.manual_seed(1)
        out = mlp(x.to(norm.weight))
        grads = torch.autograd.grad((out * pull).sum(), list(mlp.parameters()))
        found.append([out, *grads, *norm.take_measured()])
    assert "Finish" in found[0][0].grad_fn.name()
    for fused, exact in zip(*found, strict=True):
        assert (fused - exact).abs().max() <= 2e-4 * exact.abs().max().clamp(min=0.1)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 20), st.integers(0, 3))
def test_fused_attention_equals_torchs(lengths, dim, padding):
    torch.manual_seed(0)
    mask, module = torch.arange(9) < torch.tensor(lengths)[:, None], Attention(dim)
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.3)
    rows = 0.1 * torch.randn(len(lengths), 9, dim + padding) * mask[:, :, None]
    query, pull = 0.1 * torch.randn(2, len(lengths), dim)
    modules, found = [module, copy.deepcopy(module).double()], []
    attention.fuse_attention(module)
    for own in modules:
        inputs = [x.to(own.places, copy=True).requires_grad_() for x in (rows, query)]
        out = own(inputs[1], IdSequence(inputs[0][:, :, :dim], mask))
        d_rows, *grads = torch.autograd.grad((out * pull).sum(), [*inputs, *own.parameters()])
        found.append([out, d_rows * mask[:, :, None], *grads])  # padding has no table row to learn
    assert "WeightedSum" in found[0][0].grad_fn.next_functions[0][0].name()
    for fused, exact in zip(*found, strict=True):
        assert (fused - exact).abs().max() <= 1e-4 * exact.abs().max().clamp(min=0.01)


def test_the_kernels_sigmoid_is_as_exact_as_it_says():
    points = np.linspace(-40, 40, 2001, dtype=np.float32)
    found = [silu.sigmoid(point) for point in points]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-points.astype(float))), rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", ["poly2", "ffm", "deepfm"])
def test_the_switch_is_printed_stored_and_obeyed(name, log, tmp_path, capsys):
    for chosen, updates in (("stock", 0), ("fused", 10)):
        spy = patch.object(FusedTables, "update", autospec=True, side_effect=FusedTables.update)
        # The stock run takes TorchRec's pipeline, as one GPU does.
        pipelined = patch.object(model_module, "is_pipelined", return_value=chosen == "stock")
        with spy as update, pipelined:
            metrics = train(small(log, tmp_path / chosen, model__name=name, train__kernels=chosen))
        assert update.call_count == updates
        assert f"fp32, {chosen} kernels" in capsys.readouterr().err
        stored = Checkpoints(str(tmp_path / chosen)).latest().trained.kernels
        assert metrics["train"]["kernels"] == stored == chosen
    assert_same_tensors(tmp_path / "stock", tmp_path / "fused", 2e-4)


def test_auto_takes_the_kernels_for_a_long_run_on_a_cpu_and_never_on_a_gpu(log, tmp_path):
    job = job_of(small(log, tmp_path))
    layout = build_layout(job.config, job.fitted, 2400)
    runs = [(10**4, "cpu"), (10**8, "cpu"), (10**8, "cuda")]
    chosen = [kernels.choose_kernels(job.config, layout, *run) for run in runs]
    assert chosen == ["stock", "fused", "stock"]
    with pytest.raises(UserError, match="for CPUs"):
        kernels.choose_kernels(small(log, tmp_path, train__kernels="fused"), layout, 1, "cuda")


def test_auto_counts_a_narrow_tables_lookups_in_full(log, tmp_path):
    features = {"sparse": ["user"], "dense": []}
    job = job_of(small(log, tmp_path, model__name="lr", features=features, train__batch_size=10**5))
    layout = build_layout(job.config, job.fitted, 2400)
    chosen = [kernels.choose_kernels(job.config, layout, n * 10**6, "cpu") for n in (12, 13)]
    assert chosen == ["stock", "fused"]


def test_a_rerun_may_change_the_kernels(log, tmp_path):
    settings = {"model__name": "deepfm", "train__decay": "none"}
    train(small(log, tmp_path / "stock", train__epochs=2, **settings))
    train(small(log, tmp_path / "both", train__kernels="fused", **settings))
    assert train(small(log, tmp_path / "both", train__epochs=2, **settings))["train"]["steps"] == 20
    assert_same_tensors(tmp_path / "stock", tmp_path / "both", 2e-4)


def test_one_rank_skips_the_exchange_and_ends_with_the_same_checkpoint(log, tmp_path):
    settings = {"model__name": "deepfm", "features": {"sparse": ["user", "item"]}}
    train(small(log, tmp_path / "stock", **settings))
    with patch.object(ShardedEmbeddingBagCollection, "input_dist", side_effect=AssertionError):
        train(small(log, tmp_path / "fused", train__kernels="fused", **settings))
    assert_same_tensors(tmp_path / "stock", tmp_path / "fused", 2e-4)


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    """Settings for a synthetic log that fills four lanes, at widths that every kernel takes."""
    folder = tmp_path_factory.mktemp("long")
    make_log(250_000).write_parquet(folder / "log.parquet")
    settings = {"data__prepared": str(folder / "prepared"), "data__weight": "weight"}
    settings |= {"train__batch_size": 4096, "model__embedding_dim": 16, "model__mlp": [128, 32]}
    job = job_of(small(folder / "log.parquet", folder / "out", **settings))
    assert len(Reader(job.splits.train, collator_of(job), 4096, seed=0).lanes()) == 4
    return folder / "log.parquet", settings


@pytest.mark.parametrize(
    ("name", "placement"),
    [(name, "table_wise") for name in MODELS]
    + [("dcn_v2", placement) for placement in ("row_wise", "column_wise", "replicated")],
)
def test_fused_equals_stock_on_two_ranks(name, placement, long_log, ranks, tmp_path):
    log, settings = long_log
    settings = settings | {"model__name": name, "sharding__tables": {"*": placement}}
    stock, fused = (
        ranks(2).train(small(log, tmp_path / chosen, train__kernels=chosen, **settings))
        for chosen in ("stock", "fused")
    )
    assert (stock["train"]["kernels"], fused["train"]["kernels"]) == ("stock", "fused")
    assert fused["test"]["logloss"] == pytest.approx(stock["test"]["logloss"], abs=1e-5)
    assert_same_tensors(tmp_path / "stock", tmp_path / "fused", 2e-4)


def test_a_compiled_network_trains_alike_on_one_rank_and_two(log, ranks, tmp_path):
    services.program("g++")
    settings = {"model__name": "deepfm", "model__mlp": [8], "train__clip_norm": 5.0}
    train(small(log, tmp_path / "eager", **settings))
    torch._dynamo.utils.counters.clear()
    train(small(log, tmp_path / "one", train__compile=True, **settings))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    ranks(2).train(small(log, tmp_path / "two", train__compile=True, **settings))
    for name in ("one", "two"):
        assert_same_tensors(tmp_path / "eager", tmp_path / name, 1e-3)
    with pytest.raises(UserError, match="cannot trace the fused kernels"):
        train(small(log, tmp_path / "fused", train__compile=True, train__kernels="fused"))
