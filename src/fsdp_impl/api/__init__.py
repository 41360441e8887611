"""What users call. `fsdp_impl` exports all of it that is public."""
