# GPU nodes on Crusoe, for `pixkiln cluster`. This has never been applied to the real service.

terraform {
  required_version = ">= 1.4"
  required_providers {
    crusoe = {
      source  = "crusoecloud/crusoe"
      version = "~> 1.1"
    }
  }
}

locals {
  cidr = "10.64.0.0/16"
  # A network of your own denies all traffic until a rule allows it.
  rules = {
    ssh      = { direction = "ingress", protocols = "tcp", from = join(",", var.allowed_cidrs), to = local.cidr, ports = "22" }
    internal = { direction = "ingress", protocols = "tcp,udp", from = local.cidr, to = local.cidr, ports = "1-65535" }
    outward  = { direction = "egress", protocols = "tcp,udp", from = local.cidr, to = "0.0.0.0/0", ports = "1-65535" }
  }
}

resource "crusoe_vpc_network" "cluster" {
  name = "${var.name}-network"
  cidr = local.cidr
}

resource "crusoe_vpc_subnet" "cluster" {
  name     = "${var.name}-subnet"
  cidr     = cidrsubnet(local.cidr, 4, 0)
  location = var.location
  network  = crusoe_vpc_network.cluster.id
}

resource "crusoe_vpc_firewall_rule" "allow" {
  for_each          = local.rules
  name              = "${var.name}-${each.key}"
  network           = crusoe_vpc_network.cluster.id
  action            = "allow"
  direction         = each.value.direction
  protocols         = each.value.protocols
  source            = each.value.from
  source_ports      = "1-65535"
  destination       = each.value.to
  destination_ports = each.value.ports

  # The provider fails if it makes a subnet and a firewall rule at the same time.
  depends_on = [crusoe_vpc_subnet.cluster]
}

data "crusoe_ib_networks" "all" {}

module "capacity" {
  source        = "./capacity"
  count         = var.infiniband ? 1 : 0
  networks      = data.crusoe_ib_networks.all.ib_networks
  location      = var.location
  instance_type = var.instance_type
  new_nodes     = var.nodes - var.existing_nodes
  pinned        = var.pinned_ib_network
}

resource "crusoe_ib_partition" "cluster" {
  count         = var.infiniband ? 1 : 0
  name          = "${var.name}-partition"
  ib_network_id = module.capacity[0].network
}

resource "crusoe_storage_disk" "data" {
  count    = var.nodes
  name     = "${var.name}-data-${count.index}"
  location = var.location
  size     = "${var.disk_gib}GiB"
  type     = "persistent-ssd"
}

resource "crusoe_compute_instance" "node" {
  count                 = var.nodes
  name                  = "${var.name}-${count.index}"
  type                  = var.instance_type
  image                 = var.image
  location              = var.location
  ssh_key               = var.public_key
  startup_script        = file("${path.module}/mount-disk.sh")
  disks                 = [{ id = crusoe_storage_disk.data[count.index].id, attachment_type = "data", mode = "read-write" }]
  network_interfaces    = [{ subnet = crusoe_vpc_subnet.cluster.id }]
  host_channel_adapters = var.infiniband ? [{ ib_partition_id = crusoe_ib_partition.cluster[0].id }] : null
}
