"""Evaluate a plan: in full, or from the changes of its inputs."""
