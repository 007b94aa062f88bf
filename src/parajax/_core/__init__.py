"""Running a job. This layer knows no pytree and no signature."""
