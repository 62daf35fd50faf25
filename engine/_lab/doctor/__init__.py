"""The doctor replays a log once, and explains what keeps windows from firing or from being right.

`examination` runs the replay, while the kernels `tap`, `holding` and `disorder` and the classes in `records` observe it
in bounded memory. `evidence` adds what is normal for this job and log, and `checks` turn that into findings.
`diagnosis` combines the findings with `profile`, `vitals` and `why`, and `text` and `page` display it.
"""
