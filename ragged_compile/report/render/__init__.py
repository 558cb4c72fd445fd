"""From the plain data of a report to text, JSON, HTML and files."""
