//! A whole box: a Debian guest with systemd, nats-server and the package, which delivers to a
//! ClickHouse outside it. Run `scripts/test-box`, which makes the image and the packages.

mod disk;
mod guest;
mod publisher;
mod shell;
mod site;

mod fixture;
mod package;
mod power_cuts;
mod service;

/// The value of a variable that `scripts/test-box` sets.
fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set. Run scripts/test-box."))
}
