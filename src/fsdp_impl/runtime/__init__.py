"""What happens while a sharded model runs. docs/architecture.md is the map."""
