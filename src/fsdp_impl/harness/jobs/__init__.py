"""What is trained: a user's `Job`, a Hugging Face model, or the built-in one."""
