"""What knows nothing of models: errors, findings, files, limits, plugins and workers."""
