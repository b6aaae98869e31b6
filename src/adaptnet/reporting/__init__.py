"""Analysis of trained models (linear regions, figures, the HTML report) and terminal output."""
