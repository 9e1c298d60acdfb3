"""Fit heads to labelled examples, and judge every method on them."""
