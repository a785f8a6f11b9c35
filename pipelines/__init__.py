"""Custom diffusers classes. Exports carry these files, so they never import lcm_toolkit."""
