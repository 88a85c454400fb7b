"""What only the back ends share: SSH, remote job folders and shell scripts."""
