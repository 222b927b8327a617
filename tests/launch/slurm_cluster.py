"""A real Slurm of four nodes, run from a temporary folder on the loopback interface."""

import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import psutil
from support import wait_until

NODES = ("n1", "n2", "n3", "n4")
CPUS = 64

_SEARCH = f"{os.environ['PATH']}:/usr/sbin"
_CONF = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# With a short expiry a requeued job starts again in seconds, not in two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MessageTimeout=60
MinJobAge=3600
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES GraceTime=300
PartitionName=scavenge Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def obstacle():
    """Why no cluster can be started here, if so."""
    if missing := [
        name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=_SEARCH)
    ]:
        return f"no {', '.join(missing)}: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge"
    if not ipaddress.ip_address(_address()).is_loopback:
        return f"Slurm listens on the address of {socket.gethostname()}; map that name to 127.0.0.1 in /etc/hosts"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder, self.conf, self._daemons = folder, folder / "slurm.conf", {}

    def start(self):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server((_address(), 0))) for _ in range(len(NODES) + 1)]
            port, *ports = (each.getsockname()[1] for each in sockets)
        nodes = "\n".join(
            f"NodeName={node} NodeHostname={node} NodeAddr={_address()} Port={own} CPUs={CPUS} Gres=gpu:8 "
            "RealMemory=100000"
            for node, own in zip(NODES, ports, strict=True)
        )
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        self.conf.write_text(
            _CONF.format(host=host, address=_address(), port=port, user=user, folder=self.folder, nodes=nodes)
        )
        for gpu in range(8):
            (self.folder / f"gpu{gpu}").symlink_to("/dev/null")
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-7]\n")
        (self.folder / "munge.key-file").touch(0o600)
        (self.folder / "munge.key-file").write_bytes(os.urandom(128))

        files = [f"--{name}={self.folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
        self._spawn("munged", "munged", "--foreground", "--force", *files)
        wait_until((self.folder / "munge.socket").exists)
        self._spawn("slurmctld", "slurmctld", "-D")
        self.repair()

    def run(self, *command, check=True):
        done = subprocess.run(list(map(str, command)), env=self._environment(), capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:1000")

    def drain(self):
        """Wait until no job is queued, running or being cleaned up."""
        wait_until(lambda: not self.run("squeue", "--noheader"), seconds=600)

    def processes(self, node):
        """All that jobs run on a node."""
        return [
            process
            for process, variables in self._all_processes()
            if variables.get("SLURMD_NODENAME") == node and "SLURM_JOB_ID" in variables
        ]

    def power_off(self, node):
        """Kill everything on a node, and tell nobody."""
        tasks = self.processes(node)
        step_daemons = [each for task in tasks for each in task.parents() if each.name() == "slurmstepd"]
        self._daemons[node].kill()
        self._daemons.pop(node).wait()
        _kill([*step_daemons, *tasks])

    def repair(self):
        for node in set(NODES) - set(self._daemons):
            self._spawn(node, "slurmd", "-D", "-c", "-N", node)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t", check=False) == "idle")

    def cancel_all(self):
        # A job that is ending may yet submit a successor.
        wait_until(lambda: not (self.run("scancel", "--me", "--quiet") or self.run("squeue", "--noheader")))

    def stop(self):
        _kill([process for process, _ in self._all_processes()])
        for daemon in self._daemons.values():
            daemon.wait()

    def _spawn(self, name, program, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [shutil.which(program, path=_SEARCH), *arguments]
            self._daemons[name] = subprocess.Popen(
                command, env=self._environment(), cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _environment(self):
        return {**os.environ, "SLURM_CONF": str(self.conf)}

    def _all_processes(self):
        """The daemons and all that came from them. A slurmstepd has no parent, but it has our folder open."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                in_job = variables.get("SLURM_CONF") == str(self.conf) and "SLURM_JOB_ID" in variables
                if in_job or (process.name().startswith(("slurm", "munged")) and process.cwd() == str(self.folder)):
                    yield process, variables


def _address():
    return socket.gethostbyname(socket.gethostname())


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
