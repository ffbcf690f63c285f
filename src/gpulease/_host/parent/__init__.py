"""The parent: the process that keeps one try of a queued job, whatever becomes of the engine."""
