"""report.html: one page that needs no other file, and runs no script."""
