"""Hugging Face libraries on sharded models. Each module here imports the library that it serves."""
