"""`tune`: compares watermark strategies on one log.

survey  ->  bounds  ->  trials (+ scoring)  ->  Tuning
first pass              second pass
"""
