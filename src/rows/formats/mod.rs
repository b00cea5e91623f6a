//! Each format turns a message into JSON, so that paths and types mean the same in all of them.

pub mod influx;
pub mod protobuf;
pub mod sparkplug;
mod wire;
