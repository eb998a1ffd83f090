"""One thin file per verb. Its `run(settings)` opens the output and the session, and hands them to the layer below."""
