"""Combinations that once went wrong."""

FOUND = {}
