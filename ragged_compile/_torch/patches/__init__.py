"""Every patch of torch or another library, and every workaround for one of their faults."""
