"""`tune` compares watermark strategies on one log.

The first pass (`survey`) finds the delay that each row needs, and `bounds` derives the smallest fixed bound from it.
The second pass (`trial_pass`) runs all strategies together, and `scoring` compares their windows with the exact ones.
"""
