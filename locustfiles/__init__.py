"""Ready-made scenarios for `envusers run NAME`. They use the public API only."""
