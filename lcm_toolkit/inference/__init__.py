"""Loading students and running them."""
