"""The commands, a module a verb: parse, call, print."""
