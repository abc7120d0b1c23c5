"""Each takes float pictures [B, C, H, W] in 0..1 on the device, and draws anew for each picture.

A stack's frames are one picture's channels, so they all change alike.
"""
