"""Tasks, the workspaces in which they are worked on, and their grading."""
