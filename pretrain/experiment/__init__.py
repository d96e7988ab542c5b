"""The experiment directory: its files, provenance, metrics and trackers."""
