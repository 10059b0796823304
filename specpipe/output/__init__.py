"""A run's stored output: its directory, results and metrics."""

FORMAT_VERSION = 4  # of config.json and metrics.json
SWEEP_FILE_NAME = "sweep.json"  # in a sweep's directory: the seed of all its jobs
ERROR_FILE_NAME = "error.json"  # in a job's directory, until it runs without an error
TRACE_FILE_NAME = "trace.jsonl"  # written by a benchmark whose results have no trace
