"""This package starts a job, resolves its run, and ends it."""
