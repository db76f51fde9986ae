"""What `drawbar plan` reads and draws."""
