"""The weights of bitsandbytes and of torchao's NF4. Neither library is imported."""
