"""Avro container files, as Iceberg and Hudi keep their metadata."""
