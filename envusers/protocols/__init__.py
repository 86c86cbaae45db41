"""One module or folder for each protocol, and the registry that lists them."""
