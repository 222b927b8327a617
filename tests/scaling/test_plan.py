import json
from pathlib import Path

import pytest
from support import manyheads, need_devices

from manyheads.configs import UserError, load_config
from manyheads.configs.arithmetic import layer_flops, layer_weights
from manyheads.configs.layout import layer_kinds
from manyheads.launch import job_script
from manyheads.launch.local import run_ranks
from manyheads.scaling import plan
from manyheads.train.dry_run import dry_run

from .published import MEGATRON_MFU, MEGATRON_RUNS, SPEEDS


def planned(config, gpus, **options):
    name, *overrides = config.split()
    fixed = [override.partition("=")[0] for override in overrides]
    return plan(load_config(name, overrides), gpus, fixed=fixed, **options)["layouts"]


@pytest.mark.parametrize(("who", "config", "gpus", "speed"), SPEEDS)
def test_speeds_are_near_the_published_ones(who, config, gpus, speed):
    assert planned(config, gpus)[0]["tokens_per_s"] / gpus == pytest.approx(speed, rel=0.25)


@pytest.mark.parametrize(("config", "gpus"), MEGATRON_RUNS)
def test_large_jobs_come_near_megatrons_mfu(config, gpus):
    assert 0.75 * MEGATRON_MFU[0] < planned(config, gpus)[0]["mfu"] < MEGATRON_MFU[1]


@pytest.mark.slow
def test_memory_is_within_a_tenth_of_measured_peaks(dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import peaks

    need_devices(2)
    layouts = peaks.LAYOUTS[2][:6]
    configs = [peaks.configure(layout, dataset, tmp_path) for layout in layouts]
    for layout, stages in zip(layouts, run_ranks("peaks:measure_each", [configs], 2), strict=True):
        assert [model for _, model in stages] == pytest.approx([measured for measured, _ in stages], rel=0.1), layout


@pytest.mark.parametrize("name", ["llama-8b", "llama-70b", "transformer-big", "transformer-xl-wt103-large"])
def test_a_layouts_overrides_give_that_layout_and_memory(name):
    layouts = planned(name, 64)
    assert [row["tokens_per_s"] for row in layouts] == sorted((row["tokens_per_s"] for row in layouts), reverse=True)
    for row in layouts[::4]:
        described = dry_run(load_config(name, row["overrides"]), 64)
        assert described["layout"] == {"ranks": 64} | {key: row[key] for key in described["layout"] if key != "ranks"}
        assert max(stage["memory_gib"]["total"] for stage in described["stages"]) == pytest.approx(row["memory_gib"])
        assert row["memory_gib"] < 80


@pytest.mark.parametrize("name", ["gpt2", "transformer", "transformer-xl"])
@pytest.mark.parametrize("layers", [1, 2, 5])
def test_layers_of_a_kind_are_alike(name, layers):
    model = load_config(name, {"model.layers": layers, "model.norm_place": "pre"}).model
    sizes = [(layer_weights(model, n), layer_flops(model, n, 9)) for n in range(model.blocks + 2)]
    assert [sizes[kind] for kind in layer_kinds(model)] == sizes


def test_the_bubble_is_the_textbook_one():
    layout = "parallel.tensor=1 parallel.pipeline=4 parallel.schedule=1f1b train.micro_batch=1"
    (row,) = planned(f"gpt2-xl train.batch=24 {layout}", 8)
    step = row["step_seconds"]
    assert step["bubble"] / (step["compute"] + step["pipeline_traffic"]) == pytest.approx((4 - 1) / 12)


def test_a_slow_network_costs_only_jobs_that_span_nodes():
    def speeds(gpus):
        return [planned("llama-8b", gpus, assume={"network_gbps": gbps})[0]["tokens_per_s"] for gbps in (50, 0.5)]

    assert speeds(8)[0] == speeds(8)[1] and speeds(64)[0] > 1.2 * speeds(64)[1]


@pytest.mark.slow
def test_time_and_energy_follow_from_the_speed_and_the_assumptions():
    assumed = ["--assume=host_watts=100", "--assume=pue=1.5", "--assume=co2_kg_per_kwh=0.1"]
    best = json.loads(manyheads("plan", "gpt2", "--gpus", 16, "--gpu", "A100", *assumed, "--json").stdout)["layouts"][0]
    hours = 10e9 / best["tokens_per_s"] / 3600
    expected = hours / 24, 16 * hours, 16 * hours * 0.75, 16 * hours * 0.075
    assert (best["days"], best["gpu_hours"], best["kwh"], best["co2_kg"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("config", "gpus", "options", "message"),
    [
        ("llama-70b", 1, {}, "no layout fits on 1 x h100"),
        ("gpt2", 8, {"gpu": "tpu"}, "'tpu' is unknown"),
        ("gpt2", 12, {}, "does not fill nodes of 8"),
        ("gpt2 parallel.tensor=8", 8, {}, "cannot be split"),
        ("gpt2", 8, {"assume": {"speed": 1}}, "speed is not one of"),
        ("gpt2", 8, {"assume": {"efficiency": 50}}, "at most 1"),
    ],
)
def test_what_cannot_be_planned_is_refused(config, gpus, options, message):
    with pytest.raises(UserError, match=message):
        planned(config, gpus, **options)


def test_submit_warns_of_a_job_that_cannot_fit(caplog, monkeypatch):
    monkeypatch.setenv("MANYHEADS_SITE", "")
    job_script(load_config("llama-8b"))
    assert "fit" not in caplog.text
    job_script(load_config("llama-8b", ["parallel.zero=1", "slurm.gpu_type=nvidia_a100-sxm4-40gb"]))
    assert "cannot fit" in caplog.text and "a100-40gb has 40" in caplog.text
