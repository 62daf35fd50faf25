"""`tune` finds the watermark that waits least on a log, within a limit on loss.

`check` has the doctor examine the log, and mends how it is read. `search` chooses the guards and the options that let a
partition go, from a `survey` of each variant, which finds the delay that each row needs. `contest` runs all strategies
together (`trial_pass`) and picks one, and `confidence` says how far that choice holds. `engines` limits all of this to
what Flink or Spark can do.
"""
