"""OpenEnv, which Agent World Model speaks too."""
