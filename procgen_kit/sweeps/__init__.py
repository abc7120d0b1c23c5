"""Many runs at once. A trial is one setting of a sweep's open values, run on each game and seed."""
