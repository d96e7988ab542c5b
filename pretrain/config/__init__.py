"""Typed flags, their checks, and presets."""
