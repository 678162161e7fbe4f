"""Tests that need a GPU. `make gpu-check` runs them, together with the tests of the kernels."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import run_in_parallel
from benchmarks.worker import build_model_and_loader, join_local_group
from hgclr_dist import Classifier, evaluate, train
from hgclr_dist.encoder.backends import Backends
from hgclr_dist.encoder.loading import load_encoder
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.runtime.environment import LOOPBACK_ENVIRONMENT, override_environment
from hgclr_dist.training.optimizations import enable_optimizations
from hgclr_dist.training.optimizer import build_optimizer
from tests.support import samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def process_group():
    with join_local_group(GPU):
        yield


def build_engine(config, notify=pytest.fail):
    from hgclr_dist.training.engine import Engine

    model, loader = build_model_and_loader(config, GPU)
    enable_optimizations(model, config, loader, pytest.fail)
    return Engine(model, build_optimizer(model, config.train), config, loader.micro_batch_count, notify), loader


def run_steps(engine, loader, step_count=15):
    """Return each step's totals, and the final weights."""
    totals = [engine.step(loader.load_step(step), 1 / (step + 1)) for step in range(step_count)]
    weights = [weight.flatten() for _, weight in engine.iter_weights()]
    return torch.stack(totals).cpu().numpy(), torch.cat(weights).cpu().numpy()


@pytest.mark.parametrize(
    "backends", [Backends(fused=True, fused_layers=True, attention="triton"), Backends(attention="flash")], ids=str
)
@pytest.mark.parametrize("model_type", ["roberta", "distilbert", "modernbert"])
def test_packed_encoder_in_bf16_matches_hugging_face_model(encoders, model_type, backends):
    hf_model, encoder = load_encoder(download_model(encoders[model_type]), model_type, 64, ["a"])
    hf_model.to(GPU)
    lengths = np.array([40, 1, 7, 64, 7])
    input_ids = torch.randint(1, 60, (int(lengths.sum()),), device=GPU)
    sequences = input_ids.split(lengths.tolist())
    expected = torch.cat([hf_model.base_model(sequence[None])[0][:, 0] for sequence in sequences])
    encoder.backends = backends
    encoder.activation_dtype = torch.bfloat16
    assert (encoder(encoder.word_embeddings(input_ids), lengths) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "overrides", [{}, {"cluster.zero_stage": 2}, {"speed.cuda_graphs": False}, {"train.micro_batch_size": 8}], ids=str
)
def test_step_after_warmup_does_not_synchronize(config, process_group, overrides, monkeypatch):
    engine, loader = build_engine(config.with_dotted_overrides(overrides))
    for _ in range(2):
        engine.step(loader.load_step(0), 1.0)
    try:
        monkeypatch.setattr(torch.cuda, "synchronize", None)
        torch.cuda.set_sync_debug_mode("error")
        totals = engine.step(loader.load_step(0), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert totals.isfinite().all()


@pytest.mark.parametrize("overrides", [{}, {"cluster.zero_stage": 2}, {"method.graph": "gat"}], ids=str)
def test_replayed_steps_are_bit_identical_to_eager_steps(config, process_group, overrides):
    config = config.with_dotted_overrides(overrides | {"model.attention_dropout": True})
    eager_engine, loader = build_engine(config)
    assert eager_engine._graphed_step or eager_engine._graphed_model
    eager_engine._graphed_step = None
    eager_engine._graphed_model = None
    np.testing.assert_equal(run_steps(*build_engine(config)), run_steps(eager_engine, loader))


def test_step_after_failed_capture_notifies_once_and_gives_same_result(config, process_group):
    notices = []
    engine, loader = build_engine(config, notices.append)
    cast_projections = engine.model.cast_projections

    def cast_after_host_read(projections):
        return cast_projections(projections + 0 * projections.sum().item())

    engine.model.cast_projections = cast_after_host_read
    np.testing.assert_equal(run_steps(engine, loader), run_steps(*build_engine(config)))
    assert len(notices) == 1
    assert torch.rand(2, device=GPU).isfinite().all()


def train_on_shared_gpu(configs, store_path, rank):
    """NCCL rejects two workers on one GPU, so they communicate through Gloo."""
    with override_environment(LOOPBACK_ENVIRONMENT):
        dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    with join_local_group(GPU):
        return [run_steps(*build_engine(config), 6)[0] for config in configs]


def test_two_workers_with_graphs_or_overlapped_reductions_match_one_worker(config, process_group, tmp_path):
    config = config.with_overrides(model={"dropout": 0.0})
    configs = [
        config.with_overrides(cluster={"zero_stage": stage}, speed={"cuda_graphs": cuda_graphs})
        for stage, cuda_graphs in [(0, True), (1, True), (1, False), (2, True), (2, False)]
    ]
    results = run_in_parallel(train_on_shared_gpu, [(configs, str(tmp_path / "store"), rank) for rank in range(2)])
    expected, _ = run_steps(*build_engine(config), 6)
    for totals in np.sum(results, axis=0):
        np.testing.assert_allclose(totals, expected, rtol=0.03)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"cluster.zero_stage": 3, "train.micro_batch_size": 8}, {"speed.kernels": False}, {"speed.flash": False}],
    ids=str,
)
def test_resumed_training_matches_fp32_reference(config, tmp_path, capfd, overrides):
    config = config.with_overrides(
        train={"max_steps": 12, "decay": False, "micro_batch_size": overrides.get("train.micro_batch_size")},
        cluster={"device": "cuda", "workers": 1},
    )
    train(config.with_overrides(out=tmp_path / "reference", speed={"precision": "fp32", "kernels": False}))
    config = config.with_dotted_overrides(overrides)
    train(config.with_overrides(train={"max_steps": 6}))
    result = train(config)
    actual, expected = (
        [record["loss"] for record in samples.read_records(tmp_path / name)] for name in ("run", "reference")
    )
    assert actual == pytest.approx(expected, rel=0.05)
    for device in ("cpu", "cuda"):
        scores = evaluate(Classifier.load(result.model, device), config.data, "dev")
        assert scores["micro_f1"] == pytest.approx(result.scores["micro_f1"], abs=0.1)
    assert "Turned off" not in capfd.readouterr().err
