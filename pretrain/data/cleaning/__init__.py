"""This package removes copies, test data, other languages and web junk from a corpus, for `pretrain clean`."""
