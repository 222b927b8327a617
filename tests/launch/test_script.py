"""The batch script says what the config says, and a user's text stays text in it."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import manyheads, tiny, tiny_arguments

from manyheads import launch
from manyheads.configs import UserError, load_config
from manyheads.configs.slurm import SlurmConfig, parse_time
from manyheads.launch import slurm
from manyheads.launch.container import rank_command
from manyheads.launch.script import batch_script, command_line, output_path

TRAPS = [*" \t'\"\\#%$`;&|*?~!{}=é", "$(touch pwned)", "%j", "%%", "a", "#SBATCH --hold"]
ONE_LINE = st.lists(st.sampled_from(TRAPS), min_size=1, max_size=8).map("".join)
ANY_TEXT = st.lists(
    ONE_LINE | st.sampled_from(["\n", "\r\n", "\udcff"]) | st.text(st.characters(min_codepoint=1, codec="utf-8"))
).map("".join)


@given(st.lists(ANY_TEXT, min_size=1, max_size=4))
def test_bash_reads_back_every_word(words):
    line = command_line(["printf", r"%s\0", *words])
    assert line.splitlines() == [line]
    assert subprocess.run(["bash", "-c", line], capture_output=True).stdout.split(b"\0")[:-1] == [
        *map(os.fsencode, words)
    ]


@pytest.mark.slow
def test_slurm_reads_back_options_paths_and_variables(cluster, home):
    cases = []

    @settings(max_examples=20)
    @given(ONE_LINE, ONE_LINE, ANY_TEXT.filter(lambda text: "\udcff" not in text))
    def queue(name, comment, value):
        log = home / f"{len(cases)}{name}" / "log"
        log.parent.mkdir()
        request = SlurmConfig(options=[f"--comment=<{comment}>"], env={"VALUE": value})
        script = batch_script(request, name, output_path(log), {}, ['printf %s "$VALUE"'])
        cases.append((slurm.sbatch(script), log, f"<{comment}>", value))

    queue()
    cluster.drain()
    for job, log, comment, value in cases:
        assert cluster.field(job, "Comment") == comment
        assert log.read_bytes() == value.encode()
    assert not list(home.rglob("pwned"))


@pytest.mark.slow
def test_times_mean_what_they_mean_to_slurm(cluster):
    for text in "90", "30:00", "4:00:00", "2-0", "1-12", "1-2:30", "1-2:03:00", "100:00:00":
        job = cluster.run("sbatch", "--parsable", "--hold", f"--time={text}", "--wrap=true")
        assert parse_time(text) == parse_time(cluster.field(job, "TimeLimit"))
    assert (parse_time("1-02:03:04"), parse_time("5:07"), parse_time("UNLIMITED")) == (93784, 307, None)


def test_the_script_has_the_request_the_setup_and_the_variables(home):
    keys = "nodes=16 partition=gpu account=lab qos=high constraint=ib&h100 time=12:00:00 memory=500G cpus_per_rank=12"
    more = ["options=[--exclusive, --mail-user=me@example.org]", "setup=module load cuda", "env.NCCL_DEBUG=WARN"]
    script = manyheads("submit", "llama-8b", *(f"slurm.{key}" for key in [*keys.split(), *more]), "--dry-run").stdout
    options = "nodes=16 ntasks-per-node=8 gpus-per-node=8 cpus-per-task=12 partition=gpu account=lab qos=high mem=500G"
    options += ' constraint="ib&h100" time=12:00:00 exclusive mail-user=me@example.org requeue signal=USR1@300'
    expected = {*(f"#SBATCH --{option}" for option in options.split()), "module load cuda", "export NCCL_DEBUG=WARN"}
    assert expected <= set(script.splitlines())
    assert not (home / "runs").exists()


@pytest.mark.parametrize(
    ("override", "present", "absent"),
    [
        ("slurm.gpus_per_node=0", "--ntasks-per-node=1\n", "gpus"),
        ("slurm.gpu_type=h100", "--gpus-per-node=h100:8\n", "gres"),
        ("slurm.options=--gres=gpu:8", "--gres=gpu:8\n", "gpus-per-node"),
        ("slurm.exclude=n[1-2]", '--exclude="n[1-2]"\n', "nodelist"),
        ("slurm.time=4", "--signal=USR1@60\n", "@300"),
        ("train.stop_at=5", "config.yaml train.stop_at=5\n", "array"),
    ],
)
def test_keys_change_the_script(home, override, present, absent):
    script = launch.job_script(load_config("decoder", [override, "run.dir=/runs/a"]))
    assert present in script and absent not in script


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["slurm.time=4h"], "slurm.time=4h: should be minutes"),
        (["slurm.memory=lots"], "should be a size such as 500G"),
        (["slurm.partition=a\n#SBATCH --hold"], "should be one line"),
        (["slurm.options=exclusive"], "should be a long option"),
        (["slurm.env.A;B=1"], "the name of an environment variable"),
        (["slurm.ranks_per_node=2"], "is for jobs without GPUs"),
        (["slurm.time=5", "slurm.warning_seconds=300"], "leaves nothing of slurm.time=5"),
        (
            ["slurm.nodes=3", "slurm.gpus_per_node=1", "parallel.tensor=2"],
            "slurm.nodes=3 .* multiple of 2 ranks, not 3",
        ),
        (["data.path=nowhere"], "nowhere"),
        (["model.ffn=absent:Class"], "there is no module absent"),
        (["run.dir=two\nlines"], "has a line break"),
        (["slurm.container=absent.sif"], "absent.sif does not exist"),
        (["slurm.container=image", "run.dir=a,b"], "cannot mount"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(home, dataset, overrides, complaint):
    with pytest.raises(UserError, match=complaint):
        launch.submit(tiny(dataset, "run", *overrides))
    assert [path.name for path in home.iterdir()] == ["gate.py"]


def test_without_slurm_submit_says_so(home, dataset, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    assert "there is no sbatch here" in manyheads("submit", *tiny_arguments(dataset, "run"), status=2).stderr


def test_a_site_file_fills_in_what_a_run_leaves_unset(home, monkeypatch):
    site = home / "manyheads" / "site.yaml"
    site.parent.mkdir()
    site.write_text("slurm: {account: lab, qos: low, partition: gpu, time: 4:00:00, setup: [x], env: {A: 1, B: 1}}")
    (home / "run.yaml").write_text("slurm: {partition: big, account: null, setup: [], env: {B: 2}}")
    monkeypatch.delenv("MANYHEADS_SITE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))
    request = load_config("run.yaml", ["slurm.qos=", "slurm.env.C=3"]).slurm
    assert request == SlurmConfig(
        account="lab", partition="big", time="4:00:00", setup=["x"], env={"A": "1", "B": "2", "C": "3"}
    )

    site.write_text("optim: {lr: 1}")
    with pytest.raises(UserError, match=r"sets optim\.lr, but a site file holds only"):
        load_config("decoder")


def test_containers_see_the_run_and_its_data_where_the_host_does(home):
    (home / "a.sif").touch()
    paths, mounts = ["/runs/a b", "s3://bucket/data", None], f"{home}:{home},/runs/a b:/runs/a b,/scratch"
    assert rank_command(SlurmConfig(container="a.sif", mounts=["/scratch"]), paths) == (
        [],
        ["apptainer", "exec", "--nv", "--bind", mounts, "a.sif", "python3"],
    )
    assert rank_command(SlurmConfig(container="a.sqsh", mounts=["/scratch"], python="/opt/python"), paths) == (
        ["--container-image=a.sqsh", f"--container-mounts={mounts}", f"--container-workdir={home}"],
        ["/opt/python"],
    )
