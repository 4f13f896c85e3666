"""Whole models beside bf16 and llama.cpp."""
