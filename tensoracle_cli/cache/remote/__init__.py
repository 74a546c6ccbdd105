"""The cache that a fleet shares, behind the local one."""
