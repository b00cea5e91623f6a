//! The most that the servers allow: the daemon's work with nothing kept safe, and nothing checked.

pub mod consume;
pub mod post;
