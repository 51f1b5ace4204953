"""What each page reads. It gets a visit, and gives its template's context."""
