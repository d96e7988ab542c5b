"""This package measures models on a task or a suite, for `pretrain compare`."""
