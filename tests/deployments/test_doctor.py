from pixkiln.deployments._doctor.nodes import judge_all_reduce, judge_node
from pixkiln.model_zoo._trainer.checkup import infiniband_ports, nccl_transport
from tests.support.images import write
from tests.support.site import Site, free_port


def test_it_checks_this_machine_and_names_a_dead_server(tmp_path):
    site = Site(tmp_path, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_port()}")
    lines = site.pixkiln("doctor", status=1).stdout.splitlines()
    (failed,) = (line for line in lines if line.startswith("FAILED"))
    assert "correct MLFLOW_TRACKING_URI" in failed and "all-reduce" in lines[-1]


def test_a_gpu_nodes_facts(tmp_path):
    files = {
        "state": b"4: ACTIVE\n",
        "rate": b"200 Gb/sec (4X HDR)\n",
        "link_layer": b"InfiniBand\n",
    }
    write(tmp_path / "mlx5_0/ports/1", files)
    write(tmp_path / "mlx5_1/ports/1", files | {"state": b"1: DOWN\n"})
    write(tmp_path / "mlx5_2/ports/1", files | {"link_layer": b"Ethernet\n"})
    facts = {
        **{"host": "a", "python": "3.10.1", "packages": {"torch": "2.4.1+cu121"}},
        **{"cuda": "12.1", "nccl": "2.20.5", "gpus": ["A100"] * 8},
        **{"disk_gb": 100, "shared_memory_gb": 0.06, "infiniband": infiniband_ports(tmp_path)},
    }
    checks = {check.name: check for check in judge_node("n", facts, 8, infiniband=True)}
    assert [name for name in checks if not checks[name].ok] == ["n versions", "n shared memory"]
    assert checks["n InfiniBand"].detail == "1 of 2 ports active, at 200 Gb/sec (4X HDR)"
    blind = judge_node("n", facts | {"gpus": [], "has_driver": True}, 0, infiniband=False)
    assert "n GPUs" in [check.name for check in blind if not check.ok]


def test_a_fall_back_to_sockets_is_found():
    def verdict(way):
        log = f"NCCL INFO 0[0] -> 1[1] via P2P/CUMEM\nNCCL INFO 7[7] -> 8[0] [send] via {way}"
        result = {"ranks": 16, "is_right": True, "megabytes": 268, "seconds": 0.01}
        return judge_all_reduce(result | {"transport": nccl_transport(log)}, True).ok

    assert verdict("NET/IB/0/GDRDMA") and verdict("NET/IBext/0") and not verdict("NET/Socket/0")
