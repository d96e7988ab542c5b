"""This package makes, loads and saves stock Hugging Face models."""
