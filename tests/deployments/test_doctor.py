"""`pixkiln doctor`, and its verdicts on hardware that this machine does not have."""

import pytest

from pixkiln.deployments.doctor.nodes import check_all_reduce, check_node
from pixkiln.model_zoo.node.infiniband import nccl_variables, rdma_ports
from pixkiln.model_zoo.trainer.checkup import nccl_transport
from tests.support.images import write
from tests.support.site import Site, free_port

PORT = {"number": "1", "state": "4: ACTIVE", "rate": "200 Gb/sec"}
HEALTHY_NODE = {
    "host": "a",
    "python": "3.10.1",
    "packages": {"torch": "2.5.1+cu121"},
    "cuda": "12.1",
    "nccl": "2.20.5",
    "gpus": ["A100"] * 8,
    "has_driver": True,
    "disk_gb": 100,
    "shared_memory_gb": 16,
    "capabilities": [[8, 0]] * 8,
    "kernels": ["sm_75", "sm_80", "sm_90a"],
    "rdma_ports": [
        PORT | {"adapter": "mlx5_1", "link_layer": "InfiniBand"},
        PORT | {"adapter": "mlx5_10", "link_layer": "Ethernet"},
    ],
    "nccl_ib_hca": "=mlx5_1:1",
    "locked_memory_mb": None,
}


@pytest.mark.full
def test_it_checks_this_machine_and_names_a_dead_server(tmp_path):
    site = Site(tmp_path, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_port()}")
    lines = site.pixkiln("doctor", status=1).stdout.splitlines()
    (failed,) = (line for line in lines if line.startswith("FAILED"))
    assert "correct MLFLOW_TRACKING_URI" in failed
    assert "all-reduce" in lines[-1]


@pytest.mark.parametrize(
    ("changes", "expected_gpus", "failures"),
    [
        ({}, 8, []),
        ({"packages": {"torch": "2.4.1+cu121"}}, 8, ["node versions"]),
        ({"shared_memory_gb": 0.06}, 8, ["node shared memory"]),
        ({"disk_gb": 1}, 8, ["node disk"]),
        ({"rdma_ports": []}, 8, ["node InfiniBand"]),
        ({"nccl_ib_hca": "mlx5"}, 8, ["node NCCL adapters"]),
        ({"nccl_ib_hca": "mlx5_1"}, 8, ["node NCCL adapters"]),
        ({"nccl_ib_hca": "=mlx5_1:2"}, 8, ["node NCCL adapters"]),
        ({"nccl_ib_hca": "^=mlx5_10"}, 8, []),
        ({"locked_memory_mb": 0.07}, 8, ["node locked memory"]),
        ({"capabilities": [[6, 1]]}, 8, ["node CUDA kernels"]),
        ({"capabilities": [[12, 0]]}, 8, ["node CUDA kernels"]),
        ({"capabilities": [[8, 9]]}, 8, []),
        ({"capabilities": [[12, 0]], "kernels": ["sm_90", "compute_90"]}, 8, []),
        ({"gpus": ["A100"] * 4}, 8, ["node GPUs"]),
        ({"gpus": [], "has_driver": False}, 8, ["node GPUs"]),
        ({"gpus": [], "has_driver": True}, 0, ["node GPUs"]),
        ({"gpus": [], "has_driver": False}, 0, []),
    ],
    ids=str,
)
def test_each_defect_of_a_node_fails_its_own_check(changes, expected_gpus, failures):
    checks = check_node("node", HEALTHY_NODE | changes, expected_gpus, infiniband=True)
    assert [check.name for check in checks if not check.ok] == failures


def test_active_infiniband_ports_are_counted_and_used_and_ethernet_ports_are_not(tmp_path):
    port = {
        "state": b"4: ACTIVE\n",
        "rate": b"200 Gb/sec (4X HDR)\n",
        "link_layer": b"InfiniBand\n",
    }
    write(tmp_path / "mlx5_0/ports/1", port)
    write(tmp_path / "mlx5_1/ports/1", port | {"state": b"1: DOWN\n"})
    write(tmp_path / "mlx5_2/ports/1", port | {"link_layer": b"Ethernet\n"})
    ports = rdma_ports(tmp_path)
    assert nccl_variables(ports) == {"NCCL_IB_HCA": "=mlx5_0:1"}
    assert nccl_variables(ports[1:]) == {}

    facts = HEALTHY_NODE | {"rdma_ports": ports}
    checks = {check.name: check for check in check_node("node", facts, 8, infiniband=True)}
    assert checks["node InfiniBand"].ok
    assert checks["node InfiniBand"].detail == "1 of 2 ports active, at 200 Gb/sec (4X HDR)"


@pytest.mark.parametrize(
    ("transport", "ok"),
    [("NET/IB/0/GDRDMA", True), ("NET/IBext/0", True), ("NET/Socket/0", False)],
)
def test_a_fall_back_from_infiniband_to_sockets_is_found(transport, ok):
    log = f"NCCL INFO 0[0] -> 1[1] via P2P/CUMEM\nNCCL INFO 7[7] -> 8[0] [send] via {transport}"
    result = {
        "ranks": 16,
        "is_right": True,
        "megabytes": 268,
        "seconds": 0.01,
        "transport": nccl_transport(log),
    }
    assert check_all_reduce(result, infiniband=True).ok == ok
