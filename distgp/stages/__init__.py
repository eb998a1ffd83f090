"""One file per verb: its settings, its checks and its plan. Heavy libraries load only once a verb runs."""
