"""All that enters vLLM. Every vLLM process imports this package, so it holds no code."""
