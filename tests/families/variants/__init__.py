"""More runs of the newest models than CI has time for. `make families` runs them."""
