"""What a step does: load its inputs, commit its outputs, and report."""
