//! What the other tests assume of the guest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use spool_rig::ClickHouse;

use crate::disk::SECTOR_BYTES;
use crate::guest::{Guest, UPLINK};

#[test]
#[ignore = "needs scripts/test-box"]
fn a_cut_discards_a_write_that_reached_the_disk_and_was_not_flushed() {
    let unused = spool_rig::Port::claim();
    let mut guest = Guest::new(unused.number());
    // Two sectors beyond the file system, whose journal would flush them.
    let image = File::options()
        .read(true)
        .write(true)
        .open(guest.image())
        .unwrap();
    let end = image.metadata().unwrap().len();
    image.set_len(end + 2 * SECTOR_BYTES as u64).unwrap();
    let (flushed, unflushed) = (end / SECTOR_BYTES as u64, end / SECTOR_BYTES as u64 + 1);
    guest.power_on();
    guest.run("systemctl is-system-running --wait || true; fsfreeze --freeze /");

    let write = "yes | dd of=/dev/vda count=1 iflag=fullblock oflag=direct status=none";
    guest.run(&format!(
        "{write} seek={flushed} conv=fsync; {write} seek={unflushed}"
    ));
    let read =
        format!("dd if=/dev/vda count=1 iflag=direct status=none skip={unflushed} | head -c1");
    assert_eq!(guest.run(&read), "y");
    assert_eq!(guest.cut_power(), SECTOR_BYTES);

    let mut sectors = [[0; SECTOR_BYTES]; 2];
    image
        .read_exact_at(sectors.as_flattened_mut(), end)
        .unwrap();
    assert_eq!(sectors.map(|sector| sector[0]), [b'y', 0]);
}

#[test]
#[ignore = "needs scripts/test-box"]
fn the_guest_reaches_clickhouse_through_its_uplink_and_no_other_way() {
    /// Without `restrict`, qemu would lead this address to the host's loopback.
    const HOST: &str = "10.0.2.2";
    let clickhouse = ClickHouse::started();
    let port = clickhouse.http_port().number();
    let mut guest = Guest::new(port);
    guest.power_on();
    guest.run("systemctl is-system-running --wait || true");
    let ping = |address: &str| {
        let path = address.replace(':', "/");
        format!(
            r#"timeout 10 bash -c 'exec 3<>/dev/tcp/{path}; printf "GET /ping HTTP/1.0\r\n\r\n" >&3; head -1 <&3'"#
        )
    };

    assert!(guest.run(&ping(UPLINK)).contains("200 OK"));
    guest
        .try_run(&ping(&format!("{HOST}:{port}")))
        .expect_err("the guest reached the host");
}
