"""Write data files and commit them."""
