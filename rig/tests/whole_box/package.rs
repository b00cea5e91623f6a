//! The package's life on a box: install, boot, upgrade and removal.

use spool_rig::Fault;

use crate::site::{FIRST_PACKAGE, PACKAGE, Site};

#[test]
#[ignore = "needs scripts/test-box"]
fn installed_it_delivers_starts_at_boot_and_stops_when_it_is_removed() {
    let mut site = Site::new();
    site.publish(200);

    println!("the install");
    site.install(PACKAGE);
    assert_eq!(site.unit("ActiveState"), "inactive");
    site.guest.run("runuser -u spool spool check");
    site.guest.run("systemctl enable --now spool");
    site.wait_for_exactly(200);

    println!("a reboot with a backlog");
    site.link.set(Fault::Refuse);
    site.publish(200);
    site.wait_until_stream_is_empty();
    site.guest.shut_down();
    site.guest
        .wait_for_journal("spool.service: Deactivated successfully");
    site.guest.power_on();
    assert_eq!(
        site.guest.run("systemctl is-system-running --wait"),
        "running"
    );
    assert_eq!(site.unit("ActiveState"), "active");
    site.link.set(Fault::Pass);
    site.publish(200);
    site.wait_for_exactly(600);
    assert_eq!(site.unit("NRestarts"), "0");

    println!("the removal");
    site.guest.run("dpkg --purge nats-spool");
    assert_eq!(site.unit("ActiveState"), "inactive");
    assert_ne!(site.guest.run("ls /var/lib/spool"), "");
}

#[test]
#[ignore = "needs scripts/test-box"]
fn an_upgrade_from_the_first_release_delivers_its_backlog() {
    let running_binary = |site: &mut Site| {
        let pid = site.unit("MainPID");
        site.guest.run(&format!("cksum </proc/{pid}/exe"))
    };
    let mut site = Site::running(FIRST_PACKAGE);
    site.publish(200);
    site.wait_for_exactly(200);
    site.link.set(Fault::LoseReplyThenRefuse);
    site.publish(100);
    site.link.wait_for_faults(1);
    site.publish(500);
    site.wait_until_stream_is_empty();
    assert_eq!(site.inspect()["backlog_rows"], 600);
    let first_binary = running_binary(&mut site);

    // If the packaged config has changed, dpkg asks which to keep. This is its default answer.
    site.guest
        .run(&format!("dpkg --install --force-confold {PACKAGE}"));
    assert_eq!(site.unit("ActiveState"), "active");
    assert_ne!(running_binary(&mut site), first_binary);

    site.link.set(Fault::Pass);
    site.publish(200);
    site.wait_for_exactly(1_000);
}
