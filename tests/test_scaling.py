"""What a job would do on many GPUs, as far as that can be checked without any."""

import json
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clickrank.models.layout import Field, Layout, Table
from clickrank.models.norms import BatchNorm, RankShare, share_batch
from clickrank.pipeline import container, defaults, devices
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources.synthetic import synthetic_log
from clickrank.pipeline.training import hardware, planning, sharding
from clickrank.pipeline.training.hardware import RankHardware
from tests.support import services
from tests.support.data import job_of
from tests.support.logs import configured, small
from tests.support.runs import cli, saved

GB = 10**9


def on_fake_ranks(config, folder, *requests):
    command = [sys.executable, "-m", "tests.support.fake_ranks"]
    done = cli(
        saved(config, folder), json.dumps(requests), command=command, cwd=services.TOOLS.parent
    )
    return json.loads(done.stdout)


def test_a_step_on_eight_ranks_has_few_collectives_and_operations(tmp_path):
    synthetic_log(3000).write_csv(log := tmp_path / "log.csv")
    ids = [{"name": f"id{n}", "column": "ad"} for n in range(26)]
    settings = {
        "data": {"train": log, "label": "clicked"},
        "features": {"dense": ["price"], "sparse": ids},
    }
    config = configured(settings, tmp_path / "out", train__precision="fp32", train__device="cpu")
    replicated = [
        {"sharding.tables": {f"id{n}": "replicated" for n in range(count)}} for count in (2, 12)
    ]
    plain, few, many, halved = on_fake_ranks(
        config, tmp_path, {}, *replicated, {"sharding.exchange_precision": "bf16"}
    )
    print(plain, few, many, halved)
    assert plain["collectives"] <= 6 and plain["operations"] <= 130
    assert few["collectives"] == many["collectives"] == plain["collectives"]
    assert few["operations"] == many["operations"] < plain["operations"] + 10
    assert halved["bytes"] < 0.55 * plain["bytes"]


def test_planned_memory_is_at_least_the_real_and_within_15_percent(log, tmp_path):
    sparse = [{"name": name, "column": "user", "hash_size": 400_000} for name in "abcd"]
    config = small(log, tmp_path / "out", features={"sparse": sparse}, model__embedding_dim=31)
    requests = [
        {
            "sharding.table_precision": precision,
            "train.embedding_optimizer": optimizer,
            "sharding.tables": {"*": "row_wise", "a": "table_wise"},
            "train.batch_size": 256,
        }
        for precision in ("fp32", "fp16")
        for optimizer in ("adagrad", "rowwise_adagrad")
    ]
    for request, found in zip(requests, on_fake_ranks(config, tmp_path, *requests), strict=True):
        print(request, found)
        assert found["held"] <= found["planned"] <= found["planned_on_gpu"] <= 1.15 * found["held"]


def gpus(*nodes, gpu_gb=80, host_gb=1000):
    return [
        RankHardware(f"node{node}", host_gb * GB, gpu, gpu_gb * GB)
        for node, count in enumerate(nodes)
        for gpu in range(count)
    ]


def layout_of(*rows, dim=128):
    tables = [Table(name=f"t{n}", rows=count, dim=dim, linear=0) for n, count in enumerate(rows)]
    fields = [
        Field(name=t.name, table=n, embedded=True, linear=False) for n, t in enumerate(tables)
    ]
    return Layout(
        tables=tables,
        fields=fields,
        labels=["clicked"],
        dense={"numbers": 0},
        linear_numbers=[],
        deep_numbers=[],
        weighted=False,
    )


CRITEO = layout_of(*[195_000_000] * 5, *[10**power for power in (1, 2, 3, 4, 5, 6, 4)] * 3)
LARGE = small("log", "out", train__batch_size=65_536, model__name="dcn")


def test_tables_stay_on_the_gpus_if_they_fit_and_fp16_sums_are_counted_in_full():
    fitting = planning.forecast(LARGE, CRITEO, gpus(8, 8))
    assert not any(fitting.host_bytes) and max(fitting.device_bytes) < 0.86 * 80 * GB
    half = changed(LARGE, {"sharding.table_precision": "fp16"})
    spilling = planning.forecast(half, CRITEO, gpus(8))
    needed = sum(table.rows for table in CRITEO.tables) * 128 * 6
    assert any(spilling.host_bytes) and sum(spilling.device_bytes + spilling.host_bytes) > needed
    rowwise = changed(half, {"train.embedding_optimizer": "rowwise_adagrad"})
    assert not any(planning.forecast(rowwise, CRITEO, gpus(8)).host_bytes)


def test_shards_go_to_each_ranks_own_gpu_on_nodes_of_unequal_size():
    ranks = gpus(4, 8)
    plan = sharding.make_plan(LARGE, layout_of(400_000_000, 10**6), ranks).sharding.plan["tables"]
    places = [s.placement for table in plan.values() for s in table.sharding_spec.shards]
    assert {place.rank() for place in places} == set(range(12))
    assert all(place.device().index == ranks[place.rank()].gpu for place in places)
    with pytest.raises(UserError, match="as many ranks on each node"):
        sharding.make_plan(
            changed(LARGE, {"sharding.tables": {"*": "table_row_wise"}}), CRITEO, ranks
        )


def test_the_planner_weighs_the_bandwidths():
    slow, fast = (
        sharding.make_plan(
            changed(LARGE, {"sharding.inter_node_bandwidth": rate}), layout_of(10**6), gpus(2, 2)
        )
        for rate in (1, 100)
    )
    assert slow.milliseconds > 2 * fast.milliseconds


@pytest.mark.parametrize(
    ("rows", "found", "table_rows", "batch", "ranks"),
    [
        (10**6, 8, 1000, 2048, 1),
        (45 * 10**6, 0, 1000, 4096, 1),
        (45 * 10**6, 8, 1000, 16_384, 4),
        (45 * 10**6, 8, 300 * 10**6, 16_384, 8),
        (4 * 10**9, 1, 1000, 16_384, 1),
        (4 * 10**9, 6, 1000, 98_304, 4),
        (4 * 10**9, 64, 1000, 131_072, 32),
    ],
)
def test_the_batch_and_the_ranks_follow_the_log_and_the_gpus(
    rows, found, table_rows, batch, ranks, log, tmp_path
):
    config = small(log, tmp_path, train__batch_size=None, model__name="dcn")
    split = SimpleNamespace(rows=rows, impressions=rows, clicks=rows // 5, aggregated=False)
    config = defaults.filled(config, defaults.choose(config, split, found))
    assert config.train.batch_size == batch
    job = SimpleNamespace(config=config, fitted=None, splits=SimpleNamespace(train=split))
    with patch.object(hardware, "build_layout", lambda *_: layout_of(table_rows)):
        assert hardware.ranks_and_device(job, lambda _: found, lambda: 80 * GB) == (
            ranks,
            found > 0,
        )


def test_batch_norm_that_the_user_asks_for_covers_the_whole_batch(log, tmp_path):
    slices = [
        job_of(
            small(log, tmp_path, train__batch_size=512, model__batch_norm=asked)
        ).config.model.norm_slices
        for asked in (None, True)
    ]
    assert slices == [8, None]
    with pytest.raises(UserError, match="3 does not divide the batch of 250"):
        job_of(small(log, tmp_path, model__norm_slices=3))


@given(st.sampled_from([2, 4, 8]), st.sampled_from([3, 32, 130]), st.integers(0, 99))
def test_each_slice_is_normalized_as_torch_would_by_either_path(slices, rows, seed):
    torch.manual_seed(seed)
    x = (0.02 * torch.randn(slices * rows, 5) + 0.01).double().requires_grad_()
    pull, references = torch.randn_like(x), [nn.BatchNorm1d(5).double() for _ in range(slices)]
    expected = torch.cat(
        [norm(part) for norm, part in zip(references, x.chunk(slices), strict=True)]
    )
    (gradient,) = torch.autograd.grad((expected * pull).sum(), x)
    for real in (None, torch.ones(len(x))):
        statistics = share_batch(norm := BatchNorm(5, slices=slices).double(), RankShare(len(x)))
        x.grad = None
        statistics(((found := norm(x, real)) * pull).sum()).backward()
        statistics.step()
        torch.testing.assert_close((found, x.grad), (expected, gradient))
        for name in ("running_mean", "running_var"):
            mean = torch.stack([getattr(reference, name) for reference in references]).mean(0)
            torch.testing.assert_close(getattr(norm, name), mean)


def test_a_head_may_call_a_norm_twice_or_skip_it_or_give_it_other_rows():
    twice, skipped, odd = norms = nn.ModuleList(BatchNorm(3, slices=2) for _ in range(3))
    statistics, x = share_batch(norms, RankShare(64)), torch.randn(64, 3)
    statistics(twice(x).sum() + twice(x + 10).sum() + odd(x[:5]).sum()).backward()
    statistics.step()
    torch.testing.assert_close(twice.running_mean, 0.1 * (x.mean(0) + 5))
    assert not skipped.running_mean.any() and odd.running_mean.all()


@pytest.mark.parametrize(
    ("cuda", "warning", "cause"),
    [
        (None, None, "installed without CUDA"),
        ("13.0", None, "LD_LIBRARY_PATH"),
        ("13.0", "The NVIDIA driver on your system is too old. Please update it.", "too old"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error(cuda, warning, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warning and warnings.warn(warning, stacklevel=1)
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.device_type(TrainSettings()) == "cpu"
    (tmp_path / "nvidia3").touch()
    with pytest.raises(UserError, match=cause):
        devices.device_type(TrainSettings())
    assert devices.device_type(TrainSettings(device="cpu")) == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.device_type(TrainSettings()) == "cpu"


def test_cached_files_do_not_count_as_used_memory(tmp_path, monkeypatch):
    stat = "anon 100\nactive_file 300\ninactive_file 500\n"
    for name, text in {
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": stat,
        "own": "0::/",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "CGROUPS", tmp_path)
    monkeypatch.setattr(container, "OWN_CGROUPS", tmp_path / "own")
    assert container.free_memory() == 900
