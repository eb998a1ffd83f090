"""Job files: planning their steps, and recording which of those a run has done."""
