"""Accuracy at low bits, beside llm-compressor and GGUF."""
