"""Importing tables of numbers."""
