"""How a process finds its place in a job, and what the check at start-up says of the others."""

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import Failure, UserError
from manyheads.launch import needs_srun
from manyheads.parallel.job import Job, expand_nodes, find_job, meeting_point
from manyheads.train.startup import Member, check_devices, roll_call

SHELL = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "3"}
BATCH = SHELL | {"SLURMD_NODENAME": "n09", "SLURM_PROCID": "0", "SLURM_NTASKS": "5"}
TASK = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "n[08-10]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def environment(home, monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize(
    ("variables", "job", "spreads"),
    [
        ({}, None, False),
        (SHELL, None, True),
        (BATCH, None, True),
        (BATCH | {"SLURM_JOB_NUM_NODES": "1"}, None, False),
        (TASK, Job(3, 5, 1, 2, from_srun=True), False),
        (TASK | {"SLURM_PTY_PORT": "1"}, None, False),
        (TASK | {"SLURM_STEP_NUM_TASKS": "1"}, None, False),
        (TASK | {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}, Job(9, 16, 1, 8), False),
    ],
    ids=["laptop", "salloc", "sbatch", "sbatch on one node", "srun", "srun --pty", "one task", "torchrun under srun"],
)
def test_a_process_knows_whether_it_is_a_rank(environment, monkeypatch, variables, job, spreads):
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    environment(variables)
    assert (find_job(), needs_srun()) == (job, spreads)


def test_the_user_may_name_the_meeting_point(environment):
    environment(TASK | {"MASTER_ADDR": "first-ib", "MASTER_PORT": "29500"})
    assert meeting_point() == ("first-ib", 29500)


@pytest.mark.slow
def test_node_lists_expand_as_scontrol_expands_them(cluster):
    name = st.builds("{}{:0{}d}".format, st.sampled_from(["n", "gpu-a", "r1n"]), st.integers(0, 12), st.integers(1, 3))

    @settings(max_examples=40)
    @given(st.lists(name | st.just("login"), min_size=1, max_size=20, unique=True).map(sorted))
    def check(names):
        assert expand_nodes(cluster.run("scontrol", "show", "hostlist", ",".join(names))) == names

    check()
    nodelist = "r[1-2]n[08-10,12],x"
    assert expand_nodes(nodelist) == cluster.run("scontrol", "show", "hostnames", nodelist).split()


def test_ranks_that_do_not_report_are_named_with_their_nodes(environment):
    environment(TASK)
    store = dist.HashStore()
    for rank, node in (1, "n08"), (4, "n10"):
        with pytest.raises(RuntimeError):
            roll_call(store, Job(rank, 5), Member(rank, node, "CPU", None, 0), patience=0.01)
    with pytest.raises(Failure, match="ranks 2-3 on n09 did not report"):
        roll_call(store, Job(0, 5, from_srun=True), Member(0, "n08", "CPU", None, 0), patience=0.01)


def test_a_node_that_has_lost_its_gpus_is_named():
    members = [Member(0, "n1", "H100", "a", 2), Member(1, "n1", "H100", "b", 2)]
    check_devices(members)
    with pytest.raises(Failure, match="see no GPU, while the others do: n2: ranks 2-3 on CPU"):
        check_devices([*members, Member(2, "n2", "CPU", None, 0), Member(3, "n2", "CPU", None, 0)])


def test_two_ranks_on_one_gpu_are_refused():
    with pytest.raises(UserError, match="ranks 0 and 1 on n1 have the same GPU"):
        check_devices([Member(0, "n1", "H100", "a", 1), Member(1, "n1", "H100", "a", 1)])
