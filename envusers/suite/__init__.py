"""Experiments that are described in YAML files."""
