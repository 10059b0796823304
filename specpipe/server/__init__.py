"""The HTTP server: the OpenAI API over a pipeline."""
