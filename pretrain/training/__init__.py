"""This package holds the training loop, with its schedule, health checks, validation and reports."""
