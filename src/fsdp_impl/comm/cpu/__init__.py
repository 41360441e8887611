"""Faster messages between CPU ranks on one host. Devices never use them."""
