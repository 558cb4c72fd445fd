"""From FX graphs and remarks to the plain data of a report."""
