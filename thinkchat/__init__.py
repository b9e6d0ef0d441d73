"""thinkchat has no public Python API: see docs/commands.md for what programs may rely on."""
