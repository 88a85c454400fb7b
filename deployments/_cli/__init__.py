"""The `pixkiln` command. Heavy imports wait inside the commands, so that help is quick."""
