"""A quantized weight as a value, and one module for each layout that stores it."""
