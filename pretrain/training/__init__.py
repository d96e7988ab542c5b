"""The DeepSpeed engine, the loop, checkpoints and stopping."""
