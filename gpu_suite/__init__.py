"""`python -m gpu_suite`: the GPU tests in stages, from a bare checkout. See docs/testing.md."""
