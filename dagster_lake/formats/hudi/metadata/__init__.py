"""The structures that Hudi's specification defines."""
