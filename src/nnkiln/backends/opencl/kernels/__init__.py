"""One generator for each way of spreading a kernel over work-items."""
