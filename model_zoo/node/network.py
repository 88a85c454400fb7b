"""`python -m pixkiln.model_zoo.node.network torch.distributed.run OPTIONS`: a private torchrun.

torchrun's store has no authentication, and no option keeps it from listening on every interface.
So this opens the store first, on one address. torchrun then shares that store, and so do the ranks.

A job on several nodes gets its address from the nodes' rendezvous. Any other stays on loopback.
"""

import os
import runpy
import socket
import sys

_LOOPBACK_ADDRESS = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def interface_variables(interface: str) -> dict[str, str]:
    """The variables that make gloo and NCCL listen on this interface only."""
    # Without "=", NCCL matches a prefix.
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def main() -> None:
    del sys.argv[0]
    if "--nnodes=1" in sys.argv:
        # A site's own choice of interface is meant for jobs on several nodes.
        os.environ.update(
            interface_variables(_LOOPBACK_INTERFACE),
            PET_NODE_RANK="0",
            PET_MASTER_ADDR=_LOOPBACK_ADDRESS,
            PET_MASTER_PORT="0",  # Any free port, so that jobs on one host never collide.
        )
    is_first_node = os.environ["PET_NODE_RANK"] == "0"
    _store = _open_store() if is_first_node else None  # It serves as long as this refers to it.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _open_store() -> object:
    listener = socket.create_server(
        (os.environ["PET_MASTER_ADDR"], int(os.environ["PET_MASTER_PORT"])),
        backlog=socket.SOMAXCONN,
    )
    address, port = listener.getsockname()
    os.environ["PET_MASTER_PORT"] = str(port)

    import torch  # After the bind: the port is free only for a moment.

    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # A later store of this process with the same port shares the server.
        master_listen_fd=listener.detach(),
        use_libuv=False,  # In torch 2.6, the libuv server cannot take over a socket.
    )


if __name__ == "__main__":
    main()
