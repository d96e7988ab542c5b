"""Speed and memory, measured beside other trainers in one run."""
