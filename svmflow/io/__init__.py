"""From a user's file or DataFrame to a typed table."""
