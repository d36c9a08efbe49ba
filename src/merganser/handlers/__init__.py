"""What users register, and how their functions are described and called."""
