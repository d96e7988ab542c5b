"""This package holds the losses over a vocabulary, whose logits are a small model's largest cost."""
