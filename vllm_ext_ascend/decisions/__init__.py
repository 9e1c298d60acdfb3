"""`POST /v1/choice`: one forward pass, one probability for each option."""
