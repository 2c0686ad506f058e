"""What is worked out about an attempt after it has ended, outside its measured time."""
