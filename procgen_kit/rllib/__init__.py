"""The code that depends on RLlib's old API stack (`Algorithm`, `Policy` and `ModelV2`)."""
