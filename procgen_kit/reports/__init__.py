"""Tables, figures and text that present stored results."""
