//! A disk with a volatile write cache, served to qemu over the NBD protocol.
//!
//! Ending qemu would not lose what it has written to a file, since the host's kernel has that.
//! Here a write stays in memory until the guest flushes, and is lost with the connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};

pub const SECTOR_BYTES: usize = 512;

const GREETING: &[u8] = b"NBDMAGICIHAVEOPT";
const FIXED_NEWSTYLE_AND_NO_ZEROES: u16 = 0b11;
const OPTION_EXPORT_NAME: u32 = 1;
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const OPTION_UNSUPPORTED: u32 = 0x8000_0001;
/// Neither forced writes nor trims are offered, so only a flush makes anything durable.
const HAS_FLAGS_AND_FLUSH: u16 = 0b101;

const REPLY_MAGIC: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;

/// Serves `image` until qemu ends. The thread returns how many bytes were then discarded.
pub fn serve(image: &Path, qemu: UnixStream) -> JoinHandle<usize> {
    let durable = File::options()
        .read(true)
        .write(true)
        .open(image)
        .expect("open the image");
    let mut disk = Disk {
        durable,
        unflushed: BTreeMap::new(),
    };
    thread::spawn(move || {
        // The only errors are those of the socket, and they mean that qemu has ended.
        negotiate(&qemu, disk.bytes())
            .and_then(|()| transmit(&qemu, &mut disk))
            .ok();
        disk.unflushed.len() * SECTOR_BYTES
    })
}

struct Disk {
    durable: File,
    /// Sectors by their offset in bytes.
    unflushed: BTreeMap<u64, Vec<u8>>,
}

impl Disk {
    fn bytes(&self) -> u64 {
        self.durable.metadata().expect("measure the image").len()
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut data = vec![0; length];
        self.durable
            .read_exact_at(&mut data, offset)
            .expect("read the image");
        for (at, sector) in self.unflushed.range(offset..offset + length as u64) {
            data[(at - offset) as usize..][..SECTOR_BYTES].copy_from_slice(sector);
        }
        data
    }

    fn write(&mut self, offset: u64, data: &[u8]) {
        let sectors = data.chunks(SECTOR_BYTES).map(<[u8]>::to_vec);
        self.unflushed
            .extend((offset..).step_by(SECTOR_BYTES).zip(sectors));
    }

    fn flush(&mut self) {
        for (offset, sector) in std::mem::take(&mut self.unflushed) {
            self.durable
                .write_all_at(&sector, offset)
                .expect("write the image");
        }
    }
}

/// Refuses every option, until qemu falls back on the one that each server must have.
fn negotiate(mut qemu: &UnixStream, disk_bytes: u64) -> io::Result<()> {
    qemu.write_all(GREETING)?;
    qemu.write_all(&FIXED_NEWSTYLE_AND_NO_ZEROES.to_be_bytes())?;
    let _client_flags: [u8; 4] = field(qemu)?;
    loop {
        let _magic: [u8; 8] = field(qemu)?;
        let option = u32::from_be_bytes(field(qemu)?);
        let length = u32::from_be_bytes(field(qemu)?);
        qemu.read_exact(&mut vec![0; length as usize])?;
        if option == OPTION_EXPORT_NAME {
            qemu.write_all(&disk_bytes.to_be_bytes())?;
            return qemu.write_all(&HAS_FLAGS_AND_FLUSH.to_be_bytes());
        }
        qemu.write_all(&OPTION_REPLY_MAGIC.to_be_bytes())?;
        qemu.write_all(
            [option, OPTION_UNSUPPORTED, 0]
                .map(u32::to_be_bytes)
                .as_flattened(),
        )?;
    }
}

fn transmit(mut qemu: &UnixStream, disk: &mut Disk) -> io::Result<()> {
    loop {
        let _magic_and_flags: [u8; 6] = field(qemu)?;
        let command = u16::from_be_bytes(field(qemu)?);
        let cookie: [u8; 8] = field(qemu)?;
        let offset = u64::from_be_bytes(field(qemu)?);
        let length = u32::from_be_bytes(field(qemu)?) as usize;
        assert!(
            offset.is_multiple_of(SECTOR_BYTES as u64),
            "qemu began inside a sector"
        );
        assert!(
            length.is_multiple_of(SECTOR_BYTES),
            "qemu ended inside a sector"
        );

        let no_error = [0; 4];
        let mut reply = [&REPLY_MAGIC.to_be_bytes()[..], &no_error, &cookie].concat();
        match command {
            READ => reply.extend(disk.read(offset, length)),
            WRITE => {
                let mut data = vec![0; length];
                qemu.read_exact(&mut data)?;
                disk.write(offset, &data);
            }
            FLUSH => disk.flush(),
            DISCONNECT => return Ok(()),
            _ => panic!("qemu sent the command {command}, which was not offered"),
        }
        qemu.write_all(&reply)?;
    }
}

fn field<const BYTES: usize>(mut qemu: &UnixStream) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    qemu.read_exact(&mut bytes)?;
    Ok(bytes)
}
