"""Every use of private torch API, one file per topic."""
