"""Cheaper heads for drafters, and draft vocabularies."""
