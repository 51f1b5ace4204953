"""Configuration as a document: reading the files that people write, and making the gateway match one."""
