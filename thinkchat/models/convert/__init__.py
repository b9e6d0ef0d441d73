"""Safetensors to GGUF, without PyTorch.

One tensor at a time is copied into a 16-bit GGUF, which llama.cpp quantises in a child process.
"""
