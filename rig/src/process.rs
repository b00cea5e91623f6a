//! A child process that can be run again and again, and never outlives us.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::{scratch_dir, wait_until, wait_until_ok};

const TAIL_LINES: usize = 30;

/// One program and the log of all its runs. Dropping it kills the program.
pub struct Process {
    name: String,
    child: Option<Child>,
    logs: TempDir,
}

impl Process {
    pub fn new(name: &str) -> Process {
        Process {
            name: name.to_owned(),
            child: None,
            logs: scratch_dir("log"),
        }
    }

    /// Starts `command`, with both of its outputs going to the log.
    #[track_caller]
    pub fn start(&mut self, mut command: Command) {
        assert!(!self.is_running(), "{} is already running", self.name);
        let log = || {
            File::options()
                .create(true)
                .append(true)
                .open(self.log_path())
                .expect("open the log")
        };
        command.stdin(Stdio::null()).stdout(log()).stderr(log());
        self.child = Some(spawn(command));
    }

    /// Waits for `ready`, and fails at once if the program ends instead.
    #[track_caller]
    pub fn wait_until_ready(&mut self, mut ready: impl FnMut() -> bool) {
        wait_until(&format!("{} is ready", self.name), || {
            assert!(self.is_running(), "{} ended while starting", self.name);
            ready()
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.child
            .as_mut()
            .is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    #[track_caller]
    pub fn pid(&self) -> u32 {
        self.child
            .as_ref()
            .unwrap_or_else(|| panic!("{} is not running", self.name))
            .id()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Once a child has been reaped, its id may belong to a stranger.
        assert!(self.is_running(), "{} is not running", self.name);
        let pid = Pid::from_raw(self.pid() as i32).expect("a child has a positive id");
        rustix::process::kill_process(pid, signal).expect("signal our own child");
    }

    /// Sends SIGTERM and waits for the end.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// `kill -9`. Does nothing if the program has already ended.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child
                .kill()
                .and_then(|()| child.wait())
                .expect("kill our own child");
        }
    }

    /// Waits for the program to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let child = self.child.as_mut().expect("the program was never started");
        let status = wait_until_ok(&format!("{} ends", self.name), || {
            child
                .try_wait()
                .expect("wait for our own child")
                .ok_or("it still runs")
        });
        self.child = None;
        status
    }

    /// All that it has written, over all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.logs.path().join("log")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended = self
            .child
            .as_mut()
            .and_then(|child| child.try_wait().ok().flatten());
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n");
            let fate = ended.map_or(String::new(), |status| {
                format!(", which had ended with {status}")
            });
            eprintln!("---- the last lines from {}{fate} ----\n{tail}", self.name);
        }
    }
}

/// Starts a child that the kernel kills when this process dies.
///
/// The kernel watches the *thread* that forked, so all children come from one that never ends.
#[track_caller]
pub(crate) fn spawn(command: Command) -> Child {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static PARENT: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        thread::spawn(move || {
            for (command, reply) in orders {
                reply.send(dying_with_parent(command).spawn()).ok();
            }
        });
        sender
    });

    let program = PathBuf::from(command.get_program());
    let (reply, child) = mpsc::channel();
    PARENT
        .send((command, reply))
        .expect("the parent thread never ends");
    match child.recv().expect("the parent thread never ends") {
        Ok(child) => child,
        Err(error) => panic!("cannot run {}: {error}", program.display()),
    }
}

#[expect(
    unsafe_code,
    reason = "the death signal must be set between fork and exec"
)]
fn dying_with_parent(mut command: Command) -> Command {
    let parent = rustix::process::getpid();
    let arm = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let too_late = rustix::process::getppid() != Some(parent);
        if too_late {
            Err(rustix::io::Errno::SRCH.into())
        } else {
            Ok(())
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
    command
}
