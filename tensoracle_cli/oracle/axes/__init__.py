"""Following each axis through a graph, to prove that two have one size or hold the same positions."""
