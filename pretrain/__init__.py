"""Pretrain language encoders with DeepSpeed."""
