"""What the tests share: models, references, wires that watch or misbehave, and planted faults."""
