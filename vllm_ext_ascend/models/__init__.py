"""Subclasses of model classes."""
