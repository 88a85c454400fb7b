"""The torchrun command line."""

TRAINER = "pixkiln.model_zoo._trainer"
CODE_FILE = "code.zip"


def torchrun(python: str, job_folder: str, processes: int) -> list[str]:
    """For one node. The rendezvous takes a free port, so jobs on one host never collide."""
    return [
        *(python, "-m", "torch.distributed.run"),
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"),
        *("--module", TRAINER, job_folder),
    ]
