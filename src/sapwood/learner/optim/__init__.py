"""The optimizer's settings, and the implementation of Muon."""
