"""Choosing words: greedy decoding, and reranking n-best lists."""
