"""Safetensors to GGUF, without PyTorch."""
