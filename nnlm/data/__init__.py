"""Vocabularies, corpora, importers and the chunker."""
