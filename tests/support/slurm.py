"""A real Slurm with two nodes, on loopback and without accounting."""

import os
import socket
import stat
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.hosts import SSHD, configure_sshd, make_key, ssh_config
from tests.support.site import free_port, wait_for
from tests.support.team import kill_with_children

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
PrivateData=accounts,nodes,reservations,usage,users
NodeName=DEFAULT CPUs=2 RealMemory=4000 Gres=gpu:a100:2 Features=fast
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=secret Nodes=n1,n2 Hidden=YES State=UP
"""


class Slurm:
    def __init__(self, folder, python):
        self.folder = folder
        self.bin = folder / "bin"
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.target = {
            "kind": "slurm",
            "nodes": 2,
            "gpus": 0,
            "python": str(python),
            "folder": str(folder / "shared $(disk)"),  # This name checks that paths are quoted.
            "poll_seconds": 1,
            "env": {"OMP_NUM_THREADS": "1"},
        }

    def run(self, line):
        """Run a Slurm command, and return its output."""
        environment = os.environ | self.variables
        environment["PATH"] = "/usr/bin:/bin"  # A test may have wrappers on its own.
        return subprocess.run(line.split(), env=environment, capture_output=True, text=True).stdout

    def queue(self, output_format="%i"):
        return self.run(f"squeue --all -h -o {output_format}").split()

    def processes(self, word):
        """The processes of this cluster's jobs whose command lines contain the word."""
        matches = []
        for process in psutil.process_iter(["cwd", "cmdline"]):
            is_in_cluster = (process.info["cwd"] or "").startswith(str(self.folder))
            if is_in_cluster and word in " ".join(process.info["cmdline"]):
                matches.append(process)
        return matches

    def wrap(self, programs, script):
        """Write a script for each program to `self.bin`. It finds the real program in $real."""
        self.bin.mkdir(exist_ok=True)
        for program in programs.split():
            (self.bin / program).write_text(f"#!/bin/bash\nreal=/usr/bin/{program}\n{script}\n")
            (self.bin / program).chmod(0o755)

    def hide_from_users(self):
        """Slurm hides nothing from root, so these programs run as an ordinary user."""
        self.folder.chmod(0o755)
        as_user = "setpriv --reuid=65534 --regid=65534 --clear-groups"
        self.wrap("squeue scontrol", f'exec {as_user} $real "$@"')

    def over_ssh(self):
        """The same target, through an sshd that ssh starts itself, and that opens no port."""
        make_key(self.folder / "key")
        variable = f"SLURM_CONF={self.variables['SLURM_CONF']}"
        configure_sshd(self.folder / "login", self.folder / "key", variable)
        Path("/run/sshd").mkdir(exist_ok=True)
        proxy = f"{SSHD} -i -f {self.folder}/login/sshd_config"
        return self.target | {
            "login": "door",
            "ssh_options": ssh_config(self.folder, {"door": proxy}),
        }


def _write_configuration(folder):
    host, _, _ = socket.gethostname().partition(".")
    ports = [free_port() for _ in range(3)]
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=ports))
    null_device = os.makedev(1, 3)  # Slurm wants a device file for each GPU.
    for number in range(2):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, null_device)
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-1]\n")
    subprocess.run(["/usr/sbin/mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)


@contextmanager
def slurm_cluster(folder, python):
    _write_configuration(folder)
    slurm = Slurm(folder, python)
    with ExitStack() as stack, (folder / "daemons.log").open("w") as log:

        def start(program, *arguments):
            command = [f"/usr/sbin/{program}", *arguments]
            process = psutil.Popen(
                command, env=os.environ | slurm.variables, stdout=log, stderr=log
            )
            stack.callback(kill_with_children, process)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_for(
            lambda: slurm.run("sinfo -hNpmain -o %t").split() == ["idle"] * 2, 60, "idle nodes"
        )
        try:
            yield slurm
        finally:
            slurm.run("scancel --user=root")
            wait_for(lambda: not slurm.queue(), 60, "empty queue")
