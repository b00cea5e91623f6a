//! Runs the generated SQL on a real server.
