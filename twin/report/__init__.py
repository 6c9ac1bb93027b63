"""HTML reports, figures and the text that they share with the terminal."""
