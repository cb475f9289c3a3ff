"""The structures that Iceberg's specification defines."""
