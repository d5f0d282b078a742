"""What joins the ranks of a head, and keeps wrappers such as DDP away from its shards."""
