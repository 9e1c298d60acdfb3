"""The compact head: an output layer that holds and scores only some tokens."""
