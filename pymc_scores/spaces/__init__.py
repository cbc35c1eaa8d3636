"""Sample spaces."""
