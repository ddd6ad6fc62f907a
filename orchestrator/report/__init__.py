"""Tables, figures and one HTML page, from the store alone."""
