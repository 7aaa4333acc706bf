"""What starts runs and reports on them. It knows the assets only by what `project.py` hands it."""
