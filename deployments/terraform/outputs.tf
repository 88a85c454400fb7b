output "hosts" {
  value = [
    for node in crusoe_compute_instance.node : {
      login   = "ubuntu@${node.network_interfaces[0].public_ipv4.address}"
      address = node.network_interfaces[0].private_ipv4.address
    }
  ]
}

output "folder" {
  value = "/mnt/pixkiln"
}

output "ib_network" {
  value = one(crusoe_ib_partition.cluster[*].ib_network_id)
}
