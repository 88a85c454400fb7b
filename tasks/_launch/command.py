"""The torchrun command line."""

TRAINER = "pixkiln.model_zoo._trainer"
CODE_FILE = "code.zip"


def torchrun(python: str, job_folder: str, processes: int, nodes: int = 1) -> list[str]:
    """The rendezvous takes a free port, so jobs on one host never collide.

    On several nodes, the roll call gives it the address, the port and the node's number.
    """
    meeting = [f"--nnodes={nodes}"] if nodes > 1 else ["--standalone", "--local-addr=127.0.0.1"]
    return [
        *(python, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={processes}"),
        *("--module", TRAINER, job_folder),
    ]
