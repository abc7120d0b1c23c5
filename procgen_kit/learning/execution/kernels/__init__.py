"""The kit's CPU kernels, for what small convolutional networks spend their time on.

`deferring` collects a model's convolutions, ReLUs, sums and pools as it calls them. `steps` fuses
and differentiates that list, `program` lays it out in memory, and the C files run it.
"""
