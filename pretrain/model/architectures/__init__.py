"""One file for each value of --arch, found by its name."""
