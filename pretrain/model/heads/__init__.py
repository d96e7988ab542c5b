"""A head wraps a stock model for one kind of output, and gives its loss on a packed batch."""
