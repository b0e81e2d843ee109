"""What the drop-ins of several upstreams have in common."""
