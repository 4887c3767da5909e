"""Between tables and arrays: files, their cells, and which column is which entry. Only ``layout`` needs no pandas."""
