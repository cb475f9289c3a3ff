"""Apache Iceberg, written from its table and Puffin specifications."""
