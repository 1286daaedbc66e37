"""Results as tables and a chart, and the targets that they are judged by."""
