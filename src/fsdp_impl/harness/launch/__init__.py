"""What `ranks.py` starts ranks with: the fork server, and each rank's device and memory."""
