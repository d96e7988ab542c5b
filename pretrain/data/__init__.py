"""From text to batches: read, tokenise and cache, order, mask."""
