"""A simulated accelerator, on which the tests take a GPU's path. docs/testing.md describes it."""
