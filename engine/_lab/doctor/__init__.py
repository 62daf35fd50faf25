"""The doctor replays a log, explains what keeps windows from firing or from being right, and prescribes options.

`examination` runs a replay, while the kernels `tap`, `holding` and `disorder` and the classes in `records` observe it
in bounded memory. `evidence` adds what is normal for this job and log, and `checks` turn that into findings.
`prescription` examines the log again under their fixes, and `fixes` rewrites the findings to agree with its choice.
`diagnosis` combines all that with `profile`, `vitals` and `why`, and `text` and `page` display it.
"""
