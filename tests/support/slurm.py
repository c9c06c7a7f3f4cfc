"""A real Slurm cluster of two nodes on this host, with all that it keeps in a temporary folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.launch import GLOO
from tests.support.processes import PROGRAMS, REPOSITORY, eventually, run, started
from tests.support.s3_server import free_ports

PATH = os.pathsep.join([str(PROGRAMS), os.environ["PATH"], "/usr/sbin"])
NODES = ("127.0.0.1", "127.0.0.2")  # a job takes a node's name for its address

# No cgroups, so that nothing outside the folder changes. The nodes claim CPUs that the host may
# lack. `cred_expire` is also how long a requeued job waits.
CONFIG = """\
ClusterName=gatherless
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
MinJobAge=0
PartitionName=all Nodes=ALL Default=YES
"""
NODE = "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=8\n"


class Slurm:
    """Runs Slurm's commands against one cluster."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**GLOO, "PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, env=None, **options):
        return run(command, env={**self.env, **(env or {})}, cwd=REPOSITORY, **options)

    def submit(self, *arguments, env=None):
        """Returns the job's id."""
        output = [f"--output={self.folder}/%A.out", "--open-mode=append"]
        return self("sbatch", "--parsable", *output, *arguments, env=env).stdout.strip()

    def finish(self, job):
        """Waits for a job or a whole array. Returns the highest exit status, and the output."""
        eventually(lambda: not self("squeue", "--noheader", f"--jobs={job}").stdout, 240)
        fields = self("scontrol", "show", "job", job).stdout.split()
        codes = [one.removeprefix("ExitCode=") for one in fields if one.startswith("ExitCode=")]
        printed = (self.folder / f"{job}.out").read_text()
        print(printed)
        return max(int(number) for code in codes for number in code.split(":")), printed

    def cancel_all(self):
        self("scancel", "--partition=all")
        eventually(lambda: not self("squeue", "--noheader").stdout)


@contextmanager
def slurm_cluster():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install slurm-wlm munge")
    with ExitStack() as stack:
        # A socket's path has a limit, and munged wants its folder open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        slurm = Slurm(folder)
        _configure(folder)
        log = stack.enter_context((folder / "daemons.log").open("w"))
        daemons = []

        def start(*command):
            options = {"stdout": log, "stderr": subprocess.STDOUT, "cwd": folder}
            daemons.append(stack.enter_context(started(command, slurm.env, **options)))

        def await_(condition):
            eventually(lambda: any(one.poll() is not None for one in daemons) or condition())
            if any(one.poll() is not None for one in daemons):
                pytest.skip(f"Slurm cannot run here: {Path(log.name).read_text()[-600:]}")

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        await_((folder / "munge.pid").exists)
        start("slurmctld", "-D")
        for name in NODES:
            start("slurmd", "-D", "-N", name)
        states = ("sinfo", "--noheader", "--Node", "--format=%T")
        await_(lambda: slurm(*states, check=False).stdout.split() == ["idle"] * len(NODES))
        stack.callback(slurm.cancel_all)
        yield slurm


def _configure(folder):
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    host, ports = socket.gethostname().partition(".")[0], free_ports(1 + len(NODES))
    text = CONFIG.format(host=host, port=ports.pop(), user=getpass.getuser(), folder=folder)
    nodes = (NODE.format(name=name, host=host, port=ports.pop()) for name in NODES)
    (folder / "slurm.conf").write_text("".join([*nodes, text]))
    for name in ("state", *NODES):
        (folder / name).mkdir()
