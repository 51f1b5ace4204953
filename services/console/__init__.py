"""The web pages at /console: the read models at any position, and forms over the table of commands."""
