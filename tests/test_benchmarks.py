"""The benchmark suites run, and their counts and ratios are correct. No test depends on a real duration."""

import json
import multiprocessing.forkserver
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import (
    chart,
    commands,
    gpu_check,
    harness,
    inference,
    inputs,
    pool,
    scheduler,
    step_trace,
    trainer_baseline,
    training,
)
from benchmarks.__main__ import SUITES, main
from hgclr_dist import Config
from hgclr_kernels import compute_nt_xent
from tests.support import workers

TRAINING_VARIANTS = ["as published", "tuned stock", "Trainer", "paper's view", "compact view", "default recipe"]


@pytest.fixture
def fork_server(monkeypatch):
    """A process has one fork server. Start it with the imports that all tests share, and fork the variants from it."""
    multiprocessing.forkserver.ensure_running()
    monkeypatch.setattr(harness, "PROCESS_CONTEXT", workers.CONTEXT)


@pytest.fixture
def options(encoders, source, tmp_path, fork_server):
    """The source's documents differ in length, whereas the tiny encoder would truncate all generated ones."""
    sizes = {"batch_size": 4, "steps": 2, "warmup": 1, "min_documents": 160, "documents": 8}
    return harness.Options(data=str(source), encoder=encoders["bert"], scratch=str(tmp_path), **sizes)


def get_names(rows):
    return [row["name"] for row in rows]


def test_count_encoder_flops_matches_torch_flop_counter(encoders):
    model = transformers.AutoModel.from_pretrained(
        encoders["bert"], attn_implementation="eager", add_pooling_layer=False
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 20, dtype=torch.long))
    assert harness.count_encoder_flops(model.config, [20] * 3, cls_only=False) == counter.get_total_flops()


def test_count_encoder_flops_with_cls_only_projects_keys_and_values_of_all_tokens():
    hf_config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=20)
    keys_and_values = 5 * 2 * 12 * 12
    first_token = 2 * 12 * 12 + 2 * 5 * 12 + 2 * 12 * 20
    assert harness.count_encoder_flops(hf_config, [5], cls_only=True) == 2 * (keys_and_values + first_token)


def test_measure_median_seconds_excludes_warmup_call(monkeypatch):
    elapsed = []
    durations = iter([100, 9, 1, 2])
    monkeypatch.setattr(harness, "read_clock", lambda: sum(elapsed))
    assert harness.measure_median_seconds(lambda: elapsed.append(next(durations)), 3) == 2


@pytest.mark.parametrize(("warmup", "expected_seconds"), [(0, 1 + 10), (1, 10 + 100)])
def test_trainer_timer_covers_only_timed_steps(monkeypatch, warmup, expected_seconds):
    elapsed = [1000]
    monkeypatch.setattr(harness, "read_clock", lambda: sum(elapsed))
    timer = trainer_baseline._StepTimer(harness.Options(warmup=warmup, steps=2))
    timer.on_train_begin()
    for step, duration in enumerate([1, 10, 100], 1):
        elapsed.append(duration)
        timer.on_step_end(None, SimpleNamespace(global_step=step), None)
    assert timer.seconds == expected_seconds


def test_training_suite_times_every_variant_on_the_same_documents(options, tmp_path, capfd):
    output_path = tmp_path / "results.json"
    output_path.write_text('{"loader: stored": {}}')
    main("training", output_path=output_path, options=options)
    results = json.loads(output_path.read_text())
    assert results.pop("loader: stored") == {}
    assert json.loads(capfd.readouterr().out) == results
    [result] = results.values()
    assert get_names(result["rows"]) == TRAINING_VARIANTS
    mean_lengths = [row["tokens_per_second"] / row["documents_per_second"] for row in result["rows"]]
    assert mean_lengths[1:] == pytest.approx(mean_lengths[:-1], rel=2e-3)
    assert str(tmp_path) not in json.dumps(result)


def test_training_suite_compares_default_settings_with_each_baseline(options, monkeypatch):
    configs = []
    speeds = iter([1, 2, 4, 8, 16, 32])

    def record_variant(variant, _options):
        configs.append(variant.args[0])
        return {"documents_per_second": next(speeds)}

    monkeypatch.setattr(harness, "run_in_subprocess", record_variant)
    assert SUITES["training"](options)[-1] == {
        "name": "default recipe",
        "documents_per_second": 32,
        "times as published": 32,
        "times tuned stock": 16,
        "times Trainer": 8,
    }
    defaults = Config.load(model={"encoder": options.encoder})
    assert configs[-1].model == defaults.model
    assert configs[-1].method == defaults.method


def test_baseline_batches_contain_the_tokens_of_timed_training_steps(options):
    config = inputs.build_config(options, inputs.prepare_dataset(options, inputs.sample_documents(options, 64)))
    records = harness.run_in_subprocess(training.record_steps, config, options)
    _, *timed_batches = inputs.read_shuffled_batches(config, options)
    assert [record["step"] for record in records] == [2, 3]
    baseline_token_count = sum(sum(inputs.get_lengths(batch)) for batch in timed_batches)
    assert baseline_token_count == sum(record["tokens"] for record in records)


def test_chart_draws_every_training_variant_and_highlights_default_recipe():
    rows = [{"name": name, "documents_per_second": speed} for speed, name in enumerate(TRAINING_VARIANTS, 1)]
    result = {"options": {"encoder": "bert", "data": "wos", "batch_size": 12}, "rows": rows}
    [axes] = chart.draw_chart({"training: wos": result, "inference: wos": result}).axes
    assert [bar.get_width() for bar in axes.patches] == [1, 2, 3, 4, 5, 6]
    assert axes.get_yticklabels()[-1].get_text() == "default recipe"
    colors = [bar.get_facecolor() for bar in axes.patches]
    assert [colors.index(color) for color in colors] == [0, 0, 0, 3, 3, 5]


def test_inference_suite_divides_by_fastest_pipeline(options, monkeypatch):
    speeds = {None: 12, 1: 2, 2: 4, 8: 3}

    def report_speed(function, *arguments):
        return "model" if function is inference.train_model else {"documents_per_second": speeds[arguments[-1][0]]}

    monkeypatch.setattr(inference, "PIPELINE_BATCH_SIZES", (1, 2, 8))
    monkeypatch.setattr(harness, "run_in_subprocess", report_speed)
    assert [row["times the best pipeline"] for row in SUITES["inference"](options)] == [3, 0.5, 1, 0.75]


def test_loader_suite_reads_every_token_of_an_epoch(options):
    options = replace(options, data=None, batch_size=1024, only=("80000",))
    [row] = SUITES["loader"](options)
    texts = [document["text"] for document in inputs.sample_documents(options, 8192)]
    sequences = inputs.load_hf_tokenizer(options.encoder)(texts, truncation=True).input_ids
    expected_length = sum(map(len, sequences)) / len(sequences)
    assert row["tokens_per_second"] / row["documents_per_second"] == pytest.approx(expected_length)


def test_engines_suite_counts_three_times_the_weights_for_zero_1(options):
    [row] = SUITES["engines"](replace(options, data=None, only=("ZeRO 1",)))
    encoder_size = transformers.AutoModel.from_pretrained(options.encoder, add_pooling_layer=False).num_parameters()
    head_size = 7 * 64 * 64 + 2 * 141 * 64  # The graph encoder, the selector, the projection head and the classifier.
    assert row["ring_mb"] == pytest.approx(3 * 4 * (encoder_size + head_size) / 1e6, rel=0.03)


def test_record_calls_counts_bytes_of_computations_and_none_for_views():
    values = torch.ones(4, 8)
    with step_trace.record_calls() as calls:
        values.t().exp()
        values.mul_(2)
    assert [call.byte_count for call in calls] == [0, 2 * values.nbytes, values.nbytes]


def test_launches_suite_with_larger_batch_counts_more_bytes_and_no_more_launches(options):
    default_row, paper_row = SUITES["launches"](options)
    [large_row] = SUITES["launches"](replace(options, batch_size=64, only=("default recipe",)))
    assert get_names([default_row, paper_row]) == ["default recipe", "paper's view"]
    assert default_row["launches"] > paper_row["launches"] > 100  # The default recipe adds the pooling layer.
    assert large_row["launches"] == default_row["launches"]
    assert large_row["gb_moved"] > default_row["gb_moved"]


def test_preparing_suite_divides_durations_by_that_of_prepare(options):
    rows = SUITES["preparing"](replace(options, corpus=300, tokens=20, only=("bare tokenizer", "append")))
    assert get_names(rows) == ["bare tokenizer", "prepare", "append 1%"]
    tokenizer_row, prepare_row, _ = rows
    assert tokenizer_row["times prepare"] * prepare_row["seconds"] == pytest.approx(tokenizer_row["seconds"])
    assert 0.05 < prepare_row["peak_gb"] < 5


def test_pool_suite_trains_each_selected_group_size(options):
    rows = SUITES["pool"](replace(options, only=("12", "64")))
    assert get_names(rows) == ["pool 12", "pool 64"]
    assert rows[0]["contrastive_loss"] < rows[1]["contrastive_loss"] - 1  # It starts near log(group size).


def test_grouped_contrastive_loss_uses_only_negatives_of_the_same_group():
    projections = torch.nn.functional.normalize(torch.randn(10, 8), dim=1)
    groups = projections[:6], projections[6:]
    expected = sum(compute_nt_xent(group, group, 0, 0.1, fused=False).sum() for group in groups)
    torch.testing.assert_close(pool.compute_grouped_loss(3, projections, projections, 0, 0.1, fused=False), expected)


def test_retraining_suite_learns_from_scratch_and_from_warm_start(options):
    rows = SUITES["retraining"](replace(options, tokens=20))
    assert get_names(rows) == ["full", "warm"]
    assert all(row["test_micro_f1"] > 0.8 for row in rows)


def test_commands_suite_runs_every_command_and_api_call(options, monkeypatch):
    monkeypatch.setattr(commands, "SMALL_DOCUMENT_COUNT", options.documents)
    rows = SUITES["commands"](options)
    command_names = ["hgclr prepare", "hgclr train", "hgclr evaluate", "hgclr compare", "hgclr predict"]
    assert get_names(rows[:6]) == [*command_names, "Classifier.load"]
    assert [row["documents"] for row in rows] == [8] * 11


def test_measure_command_raises_for_failed_command():
    with pytest.raises(RuntimeError, match="hgclr no-such-command exited with status"):
        commands.measure_command("no-such-command")


def test_gpu_check_in_small_mode_reports_every_row(fork_server, tmp_path):
    status = gpu_check.main(output_directory=tmp_path, small=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row for row in results["rows"] if "error" in row] == []
    assert status == 0
    rows = {row["name"]: row for row in results["rows"]}
    assert results["ratios"].keys() == gpu_check.RATIOS.keys()
    speedup = rows["default settings"]["documents_per_second"] / rows["Trainer"]["documents_per_second"]
    assert results["ratios"]["default settings, times Trainer"] == round(speedup, 3)
    assert rows["kill and resume"]["identical"]
    assert rows["one worker through Ray"]["steps"] == 4
    selector = rows["selector, 141 labels"]
    speedup = selector["torch.compile ms"] / selector["kernel ms"]
    assert selector["times the best baseline"] == pytest.approx(speedup, rel=2e-3)
    assert rows["default settings"]["launches_per_step"] > 100
    assert "aten::mm" in (tmp_path / "profile-default.txt").read_text()


def log_turn(log_path, name):
    def append_line(text):
        with log_path.open("a") as file:
            print(text, file=file)

    append_line("setup")
    harness.wait_for_turn()
    append_line(f"{name} starts")
    time.sleep(0.05)
    append_line(f"{name} ends")
    return [{}]


def hang_in_turn():
    harness.wait_for_turn()
    time.sleep(600)


def test_scheduler_runs_one_turn_at_a_time_after_all_setups(fork_server, tmp_path):
    variants = {name: partial(log_turn, tmp_path / "log", name) for name in "ab"}
    assert list(scheduler.run_variants(variants, setup_timeout=300, turn_timeout=300)) == [{"name": "a"}, {"name": "b"}]
    assert (tmp_path / "log").read_text().splitlines() == ["setup", "setup", "a starts", "a ends", "b starts", "b ends"]


def test_scheduler_reports_each_failure_and_continues(fork_server):
    variants = {"raises": partial(int, "x"), "exits": partial(os._exit, 1), "hangs": hang_in_turn}
    variants["hangs again"] = hang_in_turn
    errors = {
        row["name"]: row["error"] for row in scheduler.run_variants(variants, setup_timeout=300, turn_timeout=0.1)
    }
    assert errors["raises"].startswith("ValueError")
    assert "without a result" in errors["exits"]
    assert errors["hangs"] == errors["hangs again"] == "timed out"


def test_scheduler_preloads_only_modules_that_do_not_call_cuda():
    script = f"""
import os, torch
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(3)
import {", ".join(scheduler.PRELOADED_MODULES)}
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
