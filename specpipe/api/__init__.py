"""The Python interface: tokenization, streams and detokenization."""
