"""The commands: flags in, a report out."""
