//! A small disk that can fill up and lose power, and what tests do to whole directories.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use tempfile::TempDir;

use crate::{scratch_dir, wait_until_ok};

const FILLER: &str = "filler";

/// The bytes in all files under `dir`, each at its length or its allocation, whichever is more.
///
/// Files that vanish meanwhile count as nothing. All names are listed before any is measured, so
/// a file that was created after another's deletion is not counted beside it.
pub fn directory_bytes(dir: &Path) -> u64 {
    let (mut folders, mut files) = (vec![dir.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder { &mut folders } else { &mut files }.push(entry.path());
        }
    }
    files
        .iter()
        .flat_map(fs::symlink_metadata)
        .map(|file| file.len().max(file.blocks() * 512))
        .sum()
}

/// Makes `to` a copy of `from`, in place of whatever it was.
#[track_caller]
pub fn copy_directory(from: &Path, to: &Path) {
    if to.exists() {
        fs::remove_dir_all(to).expect("remove the old copy");
    }
    run(Command::new("cp").arg("-a").arg(from).arg(to)).expect("copy the directory");
}

/// An ext4 image with a journal, mounted through a loop device. Needs root.
///
/// Declare it before the servers that use it, so that it is dropped after them.
pub struct ScratchDisk {
    image: PathBuf,
    mount_point: PathBuf,
    _home: TempDir,
}

impl ScratchDisk {
    #[track_caller]
    pub fn new(size_mib: u64) -> ScratchDisk {
        assert!(
            rustix::process::geteuid().is_root(),
            "a scratch disk is mounted, and that needs root"
        );
        let home = scratch_dir("disk");
        let base = home
            .path()
            .canonicalize()
            .expect("resolve the temporary directory");
        let disk = ScratchDisk {
            image: base.join("ext4.img"),
            mount_point: base.join("mount"),
            _home: home,
        };
        fs::create_dir(&disk.mount_point).expect("make the mount point");
        File::create_new(&disk.image)
            .and_then(|file| file.set_len(size_mib << 20))
            .expect("make the image");
        // Lazy initialisation would write in the background, and spoil measurements of wear.
        let eager = "lazy_itable_init=0,lazy_journal_init=0";
        run(Command::new("mkfs.ext4")
            .args(["-q", "-m0", "-b4096", "-E", eager])
            .arg(&disk.image))
        .expect("format the image");
        disk.mount();
        disk
    }

    pub fn path(&self) -> &Path {
        &self.mount_point
    }

    /// Adds mount options, until the next power cut.
    #[track_caller]
    pub fn remount(&self, options: &str) {
        self.open_own_filesystem();
        run(Command::new("mount")
            .args(["-o", &format!("remount,{options}")])
            .arg(&self.mount_point))
        .expect("remount");
    }

    /// Makes all that has been written durable, as the kernel does every half minute.
    #[track_caller]
    pub fn write_back(&self) {
        rustix::fs::syncfs(self.open_own_filesystem().0).expect("sync the scratch disk");
    }

    /// Takes every free byte, as another program might. Call it again to take what has been freed
    /// since.
    #[track_caller]
    pub fn fill(&self) {
        let (root, _) = self.open_own_filesystem();
        let filler = File::options()
            .create(true)
            .append(true)
            .open(self.mount_point.join(FILLER));
        let filler = filler.expect("create the filler");
        // Deleted blocks become free only when the journal commits.
        self.write_back();
        for step_bytes in [1 << 20, 4096] {
            let length = || filler.metadata().expect("measure the filler").len();
            while fallocate(&filler, FallocateFlags::empty(), length(), step_bytes).is_ok() {}
        }
        assert_eq!(
            rustix::fs::fstatvfs(root)
                .expect("measure the disk")
                .f_bavail,
            0,
            "blocks are still free"
        );
    }

    /// Gives back what [`fill`](Self::fill) took.
    #[track_caller]
    pub fn make_room(&self) {
        fs::remove_file(self.mount_point.join(FILLER)).expect("delete the filler");
    }

    /// Loses all that is not synced. Every later write fails, until [`power_on`](Self::power_on).
    #[track_caller]
    #[expect(unsafe_code, reason = "only an ioctl stops ext4 without flushing it")]
    pub fn cut_power(&self) {
        const EXT4_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
        const WITHOUT_FLUSHING_THE_JOURNAL: u32 = 2;
        let (root, _) = self.open_own_filesystem();
        // SAFETY: this request reads one u32, which is what the setter passes.
        unsafe {
            ioctl(
                &root,
                Setter::<EXT4_IOC_SHUTDOWN, u32>::new(WITHOUT_FLUSHING_THE_JOURNAL),
            )
        }
        .expect("shut the scratch disk down");
    }

    /// Mounts the disk afresh. Whatever used it must have been killed.
    #[track_caller]
    pub fn power_on(&self) {
        wait_until_ok("the scratch disk is unmounted", || {
            run(Command::new("umount").arg(&self.mount_point))
        });
        self.mount();
    }

    /// A running count of the bytes written to the device. Only differences within one mount mean
    /// anything.
    #[track_caller]
    pub fn written_bytes(&self) -> u64 {
        let (_, device) = self.open_own_filesystem();
        let stat = fs::read_to_string(device.join("stat")).expect("read the device's counters");
        let sectors = stat
            .split_whitespace()
            .nth(6)
            .and_then(|field| field.parse::<u64>().ok());
        sectors.expect("the seventh counter is sectors written") * 512
    }

    #[track_caller]
    fn mount(&self) {
        run(Command::new("mount")
            .args(["-o", "loop"])
            .arg(&self.image)
            .arg(&self.mount_point))
        .expect("mount the image");
    }

    /// The guard. Were the image not mounted, the mount point would lie on the machine's own disk,
    /// so the open descriptor itself must lead back to our image. Also returns the device in sysfs.
    #[track_caller]
    fn open_own_filesystem(&self) -> (File, PathBuf) {
        let root = File::open(&self.mount_point).expect("open the mount point");
        let id = root.metadata().expect("examine the mount point").dev();
        let device = PathBuf::from(format!(
            "/sys/dev/block/{}:{}",
            rustix::fs::major(id),
            rustix::fs::minor(id)
        ));
        let backing = fs::read_to_string(device.join("loop/backing_file")).unwrap_or_default();
        assert!(
            Path::new(backing.trim_end()) == self.image,
            "{} is not a mount of {}",
            self.mount_point.display(),
            self.image.display(),
        );
        (root, device)
    }
}

impl Drop for ScratchDisk {
    fn drop(&mut self) {
        run(Command::new("umount").arg("--lazy").arg(&self.mount_point)).ok();
    }
}

fn run(command: &mut Command) -> Result<(), String> {
    let output = command
        .output()
        .map_err(|error| format!("{command:?}: {error}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(())
    } else {
        Err(format!("{command:?}: {complaint}"))
    }
}
