"""Data augmentations. Each takes float images [B, C, H, W] in 0..1 on the training device.

Random parameters are drawn per image. A frame stack is one image, so its frames all change alike.
"""
