"""Record the tower once per capacity, and route any call onto those recordings."""
