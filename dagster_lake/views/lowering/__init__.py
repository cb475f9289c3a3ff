"""Record the calls that a function makes on its inputs, and lower them to a plan."""
