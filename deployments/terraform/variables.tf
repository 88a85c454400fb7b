variable "name" {
  description = "Starts the name of everything that is made."
  type        = string
}

variable "location" {
  type = string
}

variable "instance_type" {
  description = "Its ending, such as .8x, gives the slices of InfiniBand capacity that a node takes."
  type        = string
}

variable "image" {
  type = string
}

variable "nodes" {
  type = number
}

variable "existing_nodes" {
  description = "These already hold their capacity."
  type        = number
  default     = 0
}

variable "pinned_ib_network" {
  description = "The output ib_network of the last apply. Another network would replace the partition."
  type        = string
  default     = null
}

variable "public_key" {
  type = string
  validation {
    condition     = can(regex("^(ssh|ecdsa|sk)-\\S+ \\S+", var.public_key))
    error_message = "The public key must be in OpenSSH's format, such as ssh-ed25519 AAAA..."
  }
}

variable "allowed_cidrs" {
  description = "Where SSH is let in from."
  type        = list(string)
}

variable "disk_gib" {
  type = number
}

variable "infiniband" {
  type = bool
}
