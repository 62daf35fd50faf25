"""The doctor.

examination   replays the log once, with the kernels `tap`, `holding` and `disorder` and the `records` looking on
evidence      what that replay showed, in bounded memory, and what is normal for this job and this log
checks/       turn evidence into findings
diagnosis     puts findings, `profile`, `vitals` and `why` together; `text` and `page` show them
"""
