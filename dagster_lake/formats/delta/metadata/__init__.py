"""The structures that Delta's specification defines."""
