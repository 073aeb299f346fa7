"""What a policy is and what its answers mean. The eager and compiled paths share this."""
