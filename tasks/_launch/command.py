"""The torchrun command line."""

TRAINER = "pixkiln.model_zoo._trainer"
CODE_FILE = "code.zip"
_PRIVATE_TORCHRUN = ("-m", "pixkiln.model_zoo._node.network", "torch.distributed.run")


def torchrun(python: str, job_folder: str, processes: int, nodes: int = 1) -> list[str]:
    """`model_zoo._node` passes the store's address and the node's rank in the environment."""
    options = ["--rdzv-backend=static", f"--nnodes={nodes}", f"--nproc-per-node={processes}"]
    return [python, *_PRIVATE_TORCHRUN, *options, "--module", TRAINER, job_folder]
