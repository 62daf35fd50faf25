"""Takes rows through a plan.

    source -> prepare -> time -> stage -> stage -> ... -> result

`replay` puts a whole run together, and is the place to start reading. `driver` decides which thread does what.
"""
