"""A run is stored in a local folder or in a bucket. Nothing outside this package knows which."""
