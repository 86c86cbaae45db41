"""The types, catalogues and formatting that every other layer shares. This package does no I/O."""
