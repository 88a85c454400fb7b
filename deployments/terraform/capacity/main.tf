# Chooses an InfiniBand network with room for the new nodes. It needs no provider.

variable "networks" {
  type = list(object({
    id         = string
    location   = string
    capacities = list(object({ quantity = number, slice_type = string }))
  }))
}

variable "location" {
  type = string
}

variable "instance_type" {
  type = string
}

variable "new_nodes" {
  type = number
}

variable "pinned" {
  type    = string
  default = null
}

locals {
  slices = var.new_nodes * try(tonumber(regex("\\.(\\d+)x$", var.instance_type)[0]), 1)
  roomy = [
    for network in var.networks : network.id
    if network.location == var.location && anytrue([
      for free in network.capacities : free.slice_type == var.instance_type && free.quantity >= local.slices
    ])
  ]
  chosen = var.pinned != null ? var.pinned : try(local.roomy[0], "none")
}

output "network" {
  value = local.chosen
  precondition {
    condition     = (var.pinned != null && var.new_nodes <= 0) || contains(local.roomy, local.chosen)
    error_message = "No usable InfiniBand network in ${var.location} has room for ${var.new_nodes} more ${var.instance_type}."
  }
}
