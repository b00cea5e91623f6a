//! The config file: reading it, checking it, and what it comes to.

mod model;

pub use model::*;
