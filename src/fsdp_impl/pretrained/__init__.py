"""Weights as other libraries take and give them: safetensors folders, the Hub and streams."""
