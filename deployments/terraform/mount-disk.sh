#!/bin/bash
# Mounts the data disk. Only a virtio disk with no partition and no file system is ever formatted.
set -eu
if ! blkid -L pixkiln; then
  for disk in /dev/vd?; do
    if [ "$(lsblk -n "$disk" | wc -l)" = 1 ] && ! blkid -p "$disk"; then
      mkfs.ext4 -L pixkiln "$disk"
      break
    fi
  done
fi
mkdir -p /mnt/pixkiln
mountpoint -q /mnt/pixkiln || mount -L pixkiln /mnt/pixkiln
chown ubuntu /mnt/pixkiln
