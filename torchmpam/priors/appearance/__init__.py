"""What the organ's boundary and its surroundings look like."""
