"""Tables, figures and the HTML report. They are created from stored results, without running a model."""
