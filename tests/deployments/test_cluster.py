"""The Crusoe module against the provider's schema, and the driver under real OpenTofu."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import hcl2
import pytest

from pixkiln import deployments
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.settings import load_settings
from tests.support.site import Site

MODULE = Path(deployments.__file__).with_name("terraform")
# Required and optional arguments in version 1.1.1 of the provider.
SCHEMA = {
    "crusoe_vpc_network": ("name cidr", ""),
    "crusoe_vpc_subnet": ("name cidr location network", "nat_gateway_enabled"),
    "crusoe_vpc_firewall_rule": (
        "name network action direction protocols source source_ports destination destination_ports",
        "",
    ),
    "crusoe_ib_partition": ("name ib_network_id", ""),
    "crusoe_storage_disk": ("name location size", "type"),
    "crusoe_compute_instance": (
        "name type ssh_key",
        "location image disks network_interfaces host_channel_adapters startup_script",
    ),
}
STAND_IN = """
resource "terraform_data" "node" {
  count = var.nodes
  input = { login = "ubuntu@node-${count.index}.test", address = "private-${count.index}.test" }
}
resource "terraform_data" "partition" {
  input = module.capacity.network
}
module "capacity" {
  source        = "./capacity"
  location      = var.location
  instance_type = var.instance_type
  new_nodes     = var.nodes - var.existing_nodes
  pinned        = var.pinned_ib_network
  networks = [
    for id, free in jsondecode(file("free.json")) :
    { id = id, location = "here", capacities = [{ slice_type = "a100.8x", quantity = free }] }
  ]
}
output "hosts" { value = terraform_data.node[*].output }
output "folder" { value = "/mnt/pixkiln" }
output "ib_network" { value = terraform_data.partition.output }
"""


def test_the_module_fits_the_providers_schema():
    parsed = hcl2.loads((MODULE / "main.tf").read_text())
    bodies = {
        kind.strip('"'): next(iter(named.values()))
        for resource in parsed["resource"]
        for kind, named in resource.items()
    }
    assert bodies.keys() == SCHEMA.keys()
    for kind, (required, optional) in SCHEMA.items():
        given = {key for key in bodies[kind] if key[:2] != "__"} - {"count", "for_each"}
        assert set(required.split()) <= given <= {*required.split(), *optional.split()}
    assert not any(
        isinstance(v, list) for k, v in bodies["crusoe_vpc_firewall_rule"].items() if k[:2] != "__"
    )
    node = bodies["crusoe_compute_instance"]  # Assigned lists, since blocks would be refused.
    assert [set(disk) for disk in node["disks"]] == [{"id", "attachment_type", "mode"}]
    assert [set(interface) for interface in node["network_interfaces"]] == [{"subnet"}]
    assert "ib_partition_id" in node["host_channel_adapters"]


@pytest.mark.full
def test_plan_up_resize_and_down(tmp_path, need, monkeypatch):
    tofu = need(shutil.which("tofu"), "OpenTofu")
    assert subprocess.run([tofu, "fmt", "-check", "-recursive", "-diff", MODULE]).returncode == 0
    module = shutil.copytree(MODULE, tmp_path / "module")
    (module / "outputs.tf").unlink()
    (module / "main.tf").write_text(STAND_IN)
    (tmp_path / "key.pub").write_text("ssh-ed25519 AAAA ${not a template}\n")
    site = Site(
        tmp_path,
        f'[clusters.big]\nlocation = "here"\ninstance_type = "a100.8x"\nmodule = "{module}"\n'
        f'public_key = "{tmp_path}/key.pub"\nallowed_cidrs = ["192.0.2.0/24"]\n'
        'target.setup = ["module load x"]',
    )
    monkeypatch.setenv("PIXKILN_HOME", str(site.home))

    def free(**slices):
        (module / "free.json").write_text(json.dumps(slices))

    def typed(answer, *arguments):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        command = [site.scripts / "pixkiln", "cluster", *arguments]
        return subprocess.run(command, stdin=theirs, env=site.env).returncode

    def hosts():
        return [host.address for host in load_settings().target("big").hosts]

    free(a=8, b=15)
    assert "has room for 2 more" in site.pixkiln("cluster", "plan", status=1).stderr
    free(a=8, b=16)
    assert len(site.json("cluster", "plan")["create"]) == 3
    assert "add --yes" in site.pixkiln("cluster", "up", status=2).stderr
    with pytest.raises(InputError, match="is not up"):
        hosts()
    assert typed(b"yes\n", "up") == 0 and hosts() == ["private-0.test", "private-1.test"]
    target = load_settings().target("big")
    assert (target.setup, target.infiniband, target.folder) == (
        ["module load x"],
        True,
        "/mnt/pixkiln",
    )

    free(a=64, b=0)  # The network stays the same one, so there is no room to grow.
    assert site.json("cluster", "up")["update"] == []
    site.pixkiln("cluster", "up", "--nodes", 3, "--yes", status=1)
    assert typed(b"no\n", "up", "--nodes", "1") == 1 and len(hosts()) == 2
    assert site.json("cluster", "up", "big", "--nodes", 1, "--yes")["delete"] == [
        "terraform_data.node[1]"
    ]
    assert site.json("cluster", "plan")["nodes"] == len(hosts()) == 1
    site.pixkiln("cluster", "down", status=2)
    assert site.json("cluster", "down", "--yes")["hosts"] == []
    with pytest.raises(InputError, match="is not up"):
        hosts()
