# AWS's on-demand prices for Linux, in US dollars per hour, on the date in `entered`. Prices change
# and differ by region: set `price_per_hour` in aws.yaml to override this table.
entered: 2026-12-26
g4dn.xlarge: 0.526
m5.xlarge: 0.192
