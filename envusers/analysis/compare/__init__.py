"""Decides whether run B is worse than run A by more than noise. `docs/compare.md` explains the method."""
