"""Taking a job through its steps, on an engine's ranks or in the one reference process."""
