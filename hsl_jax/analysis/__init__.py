"""Statistics, figures and tables from run directories. See docs/reports.md."""
