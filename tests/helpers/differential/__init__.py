"""Random graphs that match each rewrite, or nearly do, and the comparisons that every one of them must pass."""
