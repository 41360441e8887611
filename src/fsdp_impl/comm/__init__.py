"""Meshes, the wire, transports, and the one way in which ranks agree."""
