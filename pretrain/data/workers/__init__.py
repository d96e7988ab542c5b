"""This package spreads the work on a corpus over processes or machines, with datatrove's executors."""
