"""A query on a Ray cluster, which is the backend of its graph's first segment.

    bundles  ->  survey  ->  fold  ->  dispatch  ->  own  ->  files
                 parallel    serial    parallel      parallel

Every task is a function of its arguments, so Ray may run it again. Only `cluster` knows of Ray.
"""
