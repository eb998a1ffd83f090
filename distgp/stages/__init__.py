"""One thin file per verb, whose `run(settings)` hands the work to the layers below."""
