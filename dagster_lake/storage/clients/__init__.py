"""What differs between file systems. Paths here are absolute, and errors are the file system's own."""
