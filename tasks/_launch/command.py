"""The torchrun command line."""

TRAINER = "pixkiln.model_zoo._trainer"
CODE_FILE = "code.zip"


def torchrun(python: str, job_folder: str, processes: int, nodes: int = 1) -> list[str]:
    options = [*_rendezvous_options(nodes), f"--nproc-per-node={processes}"]
    return [python, "-m", "torch.distributed.run", *options, "--module", TRAINER, job_folder]


def _rendezvous_options(nodes: int) -> list[str]:
    if nodes > 1:
        # `model_zoo._node` passes the address, the port and the node's rank in the environment.
        return [f"--nnodes={nodes}"]
    # This picks a free port, so that jobs on one host never collide.
    return ["--standalone", "--local-addr=127.0.0.1"]
