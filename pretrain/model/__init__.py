"""Architectures, packed attention, the masked-index head, export."""
