"""The cases, a module for each group, and the small models that they share."""
