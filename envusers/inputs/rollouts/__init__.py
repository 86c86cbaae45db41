"""Reads the rollout logs that trainers write.

`files` finds the logs and `records` splits each into JSON values. A reader in `formats` turns those into episodes, and
`reading` applies the user's options to them. `summary`, `store` and `export` consume the episodes.
"""
