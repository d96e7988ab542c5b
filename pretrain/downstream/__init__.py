"""Putting an encoder to work: fine-tuning, comparing, predicting and embedding."""
