"""AD-GCL's protocols and diagnostics, on labelled collections of graphs."""
