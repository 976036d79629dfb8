"""A trace is used again only while all that it read has the value that it had when first read."""
