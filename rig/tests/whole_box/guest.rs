//! A Debian guest under qemu, on a copy of the image that is the test's own.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::JoinHandle;

use spool_rig::{Port, Process, wait_until, wait_until_ok};
use tempfile::TempDir;

use crate::shell::Shell;
use crate::{disk, setting};

/// The one address that the guest can connect to. qemu relays it to a loopback port.
pub const UPLINK: &str = "10.0.2.100:8123";

const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off \
                                cryptomgr.notests systemd.show_status=0";

pub struct Guest {
    /// Its log is the guest's console, which carries the journal.
    qemu: Process,
    /// How much of that log is from earlier boots.
    earlier_console_bytes: usize,
    powered: Option<Powered>,
    nats_port: Port,
    uplink_port: u16,
    home: TempDir,
}

struct Powered {
    shell: Shell,
    disk: JoinHandle<usize>,
}

impl Guest {
    /// A guest that is switched off, and whose [`UPLINK`] leads to this loopback port.
    pub fn new(uplink_port: u16) -> Guest {
        let home = TempDir::with_prefix("spool-rig-guest-").expect("make a temporary directory");
        let guest = Guest {
            qemu: Process::new("the guest"),
            earlier_console_bytes: 0,
            powered: None,
            nats_port: Port::claim(),
            uplink_port,
            home,
        };
        succeed(
            Command::new("cp")
                .arg("--sparse=always")
                .arg(template("root.ext4"))
                .arg(guest.image()),
        );
        guest
    }

    /// The durable contents of its disk.
    pub fn image(&self) -> PathBuf {
        self.home.path().join("root.ext4")
    }

    /// Copies a file of the host into the image, before the first boot.
    pub fn add_file(&self, source: &Path, target: &str) {
        assert!(source.is_file(), "{} is not a file", source.display());
        let request = format!("write \"{}\" {target}", source.display());
        succeed(
            Command::new("debugfs")
                .args(["-w", "-R", &request])
                .arg(self.image()),
        );
    }

    /// The loopback port that leads to the guest's NATS.
    pub fn nats_port(&self) -> &Port {
        &self.nats_port
    }

    /// Returns when the shell answers. Other services may still be starting.
    pub fn power_on(&mut self) {
        let (disk, shell) = (self.listen("disk"), self.listen("shell"));
        self.earlier_console_bytes = self.qemu.log().len();
        self.qemu.start(self.qemu_command());
        let disk = disk::serve(&self.image(), self.accept(&disk));
        let shell = Shell::open(self.accept(&shell));
        self.powered = Some(Powered { shell, disk });
    }

    /// Kills qemu, with no word to the guest. Returns how many unflushed bytes the disk discarded.
    pub fn cut_power(&mut self) -> usize {
        assert!(self.qemu.is_running(), "the guest had ended by itself");
        self.qemu.kill();
        self.powered
            .take()
            .expect("the guest is off")
            .disk
            .join()
            .expect("the disk failed")
    }

    /// Lets systemd stop every service. To qemu, a reboot is the end.
    pub fn shut_down(&mut self) {
        self.run(
            "systemd-run --quiet --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot",
        );
        assert!(self.qemu.wait().success(), "qemu failed");
        self.powered
            .take()
            .expect("the guest is off")
            .disk
            .join()
            .expect("the disk failed");
    }

    /// Runs a script as root, and returns its output.
    pub fn try_run(&mut self, script: &str) -> anyhow::Result<String> {
        self.powered
            .as_mut()
            .expect("the guest is off")
            .shell
            .run(script)
    }

    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        match self.try_run(script) {
            Ok(output) => output,
            Err(error) => panic!("{script}\nfailed in the guest: {error:#}"),
        }
    }

    /// Waits for `text` on the console, which costs the guest less than a command would.
    #[track_caller]
    pub fn wait_for_journal(&self, text: &str) {
        wait_until(&format!("the journal of this boot says {text:?}"), || {
            self.qemu.log()[self.earlier_console_bytes..].contains(text)
        });
    }

    fn qemu_command(&self) -> Command {
        // `restrict` drops every packet but those of the two forwards. Without `cmd`, a forward
        // from the guest would carry only one connection.
        let network = format!(
            "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:{}-:4222,guestfwd=tcp:{UPLINK}-cmd:nc -N 127.0.0.1 {}",
            self.nats_port, self.uplink_port,
        );
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(self.home.path());
        qemu.args(["-accel", &setting("SPOOL_BOX_ACCEL"), "-m", "256"]);
        qemu.args([
            "-nodefaults",
            "-no-user-config",
            "-display",
            "none",
            "-no-reboot",
        ]);
        qemu.arg("-kernel")
            .arg(template("vmlinuz"))
            .arg("-initrd")
            .arg(template("initrd"));
        qemu.args([
            "-append",
            KERNEL_ARGUMENTS,
            "-serial",
            "stdio",
            "-serial",
            "unix:shell",
        ]);
        qemu.args([
            "-drive",
            "file=nbd:unix:disk,format=raw,if=virtio,cache=writeback",
        ]);
        qemu.args([
            "-netdev",
            &network,
            "-device",
            "virtio-net-pci,netdev=net,romfile=",
        ]);
        qemu
    }

    fn listen(&self, name: &str) -> UnixListener {
        let path = self.home.path().join(name);
        // The socket of the last boot is in the way.
        fs::remove_file(&path).ok();
        let listener = UnixListener::bind(path).expect("listen for qemu");
        listener
            .set_nonblocking(true)
            .expect("make the listener non-blocking");
        listener
    }

    fn accept(&mut self, listener: &UnixListener) -> UnixStream {
        wait_until_ok("qemu connects", || {
            assert!(self.qemu.is_running(), "qemu ended while starting");
            listener.accept().map(|(stream, _)| stream)
        })
    }
}

/// A file of the cached image, which is only ever read.
fn template(name: &str) -> PathBuf {
    Path::new(&setting("SPOOL_BOX_IMAGE")).join(name)
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}
