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
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import load_settings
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
# Takes the place of main.tf. It creates nothing, and reads the free capacity from a file.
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


def resource_arguments():
    """The arguments of each resource in main.tf, by the resource's type."""
    arguments = {}
    for resource in hcl2.loads((MODULE / "main.tf").read_text())["resource"]:
        for kind, by_name in resource.items():
            (body,) = by_name.values()
            # The parser adds keys of its own, which start with two underscores.
            own = {key: value for key, value in body.items() if not key.startswith("__")}
            arguments[kind.strip('"')] = own
    return arguments


def test_the_module_fits_the_providers_schema():
    resources = resource_arguments()
    assert resources.keys() == SCHEMA.keys()
    for kind, (required, optional) in SCHEMA.items():
        used = resources[kind].keys() - {"count", "for_each", "depends_on"}
        assert set(required.split()) <= used
        assert used <= {*required.split(), *optional.split()}

    firewall_rule = resources["crusoe_vpc_firewall_rule"]
    assert "crusoe_vpc_subnet.cluster" in str(firewall_rule.pop("depends_on"))
    assert not any(isinstance(value, list) for value in firewall_rule.values())

    # These must be assigned lists, because the provider refuses blocks.
    node = resources["crusoe_compute_instance"]
    assert [set(disk) for disk in node["disks"]] == [{"id", "attachment_type", "mode"}]
    assert [set(interface) for interface in node["network_interfaces"]] == [{"subnet"}]
    assert "ib_partition_id" in node["host_channel_adapters"]


@pytest.mark.full
def test_the_module_is_formatted(need):
    tofu = need(shutil.which("tofu"), "OpenTofu")
    subprocess.run([tofu, "fmt", "-check", "-recursive", "-diff", MODULE], check=True)


@pytest.fixture
def site(tmp_path, need, monkeypatch):
    """A home with one cluster, "big", whose module is the stand-in. No server is started."""
    need(shutil.which("tofu"), "OpenTofu")
    module = shutil.copytree(MODULE, tmp_path / "module")
    (module / "outputs.tf").unlink()
    (module / "main.tf").write_text(STAND_IN)
    (tmp_path / "key.pub").write_text("ssh-ed25519 AAAA ${not a template}\n")
    settings = f"""
        [clusters.big]
        location = "here"
        instance_type = "a100.8x"
        module = "{module}"
        public_key = "{tmp_path}/key.pub"
        allowed_cidrs = ["192.0.2.0/24"]
        target.setup = ["module load x"]
    """
    site = Site(tmp_path, settings)
    monkeypatch.setenv("PIXKILN_HOME", str(site.home))
    return site


def set_free_gpus(site, **by_network):
    """A node takes eight GPUs, and all nodes must be on one InfiniBand network."""
    (site.folder / "module" / "free.json").write_text(json.dumps(by_network))


def run_in_terminal(site, *arguments, typing):
    """Returns the exit status of `pixkiln cluster`."""
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typing)
        command = [site.scripts / "pixkiln", "cluster", *arguments]
        return subprocess.run(command, stdin=terminal, env=site.env).returncode
    finally:
        os.close(keyboard)
        os.close(terminal)


def host_addresses():
    return [host.address for host in load_settings().target("big").hosts]


@pytest.mark.full
def test_a_cluster_is_planned_created_resized_and_destroyed_only_with_consent(site):
    # Planning checks the capacity, and creates nothing.
    set_free_gpus(site, a=8, b=15)
    assert "has room for 2 more" in site.pixkiln("cluster", "plan", status=1).stderr
    set_free_gpus(site, a=8, b=16)
    assert len(site.json("cluster", "plan")["create"]) == 3
    assert "add --yes" in site.pixkiln("cluster", "up", status=2).stderr
    with pytest.raises(InputError, match="is not up"):
        host_addresses()

    # Once it is up, it is a target.
    assert run_in_terminal(site, "up", typing=b"yes\n") == 0
    assert host_addresses() == ["private-0.test", "private-1.test"]
    target = load_settings().target("big")
    assert target.setup == ["module load x"]
    assert target.infiniband
    assert target.folder == "/mnt/pixkiln"

    # It stays on network b, even though only network a has room to grow.
    set_free_gpus(site, a=64, b=0)
    assert site.json("cluster", "up")["update"] == []
    refused = site.pixkiln("cluster", "up", "--nodes", 3, "--yes", status=1)
    assert "has room for 1 more" in refused.stderr

    # It shrinks, and a later command keeps the new size.
    assert run_in_terminal(site, "up", "--nodes", "1", typing=b"no\n") == 1
    assert len(host_addresses()) == 2
    shrunk = site.json("cluster", "up", "big", "--nodes", 1, "--yes")
    assert shrunk["delete"] == ["terraform_data.node[1]"]
    assert len(host_addresses()) == 1
    assert site.json("cluster", "plan")["nodes"] == 1

    # It goes down without the key's file, and is then no longer a target.
    (site.folder / "key.pub").unlink()
    assert "add --yes" in site.pixkiln("cluster", "down", status=2).stderr
    assert site.json("cluster", "down", "--yes")["hosts"] == []
    with pytest.raises(InputError, match="is not up"):
        host_addresses()
