"""A Python call becomes a job, and the job's arrays become its result."""
