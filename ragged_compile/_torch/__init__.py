"""Every use of private torch API, one file per topic. This module itself imports no torch."""
