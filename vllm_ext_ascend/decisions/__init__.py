"""Decisions: a probability for each option of a question, over HTTP or offline."""
