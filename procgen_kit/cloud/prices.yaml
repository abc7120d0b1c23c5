# AWS's on-demand prices for Linux, in US dollars an hour. They change, and differ by region:
# `price_per_hour` in aws.yaml overrides them.
entered: 2026-12-26
g4dn.xlarge: 0.526
m5.xlarge: 0.192
