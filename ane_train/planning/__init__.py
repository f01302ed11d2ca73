"""Options, and how each `auto` is settled: by the rules, the self-test, the cost model and timing."""
