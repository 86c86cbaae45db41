"""`envusers sweep` runs the grid of the openenv-scaling project and writes that project's files."""
