"""Running a user's own code: a dataset's class and its transform."""
