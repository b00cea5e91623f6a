//! Root's shell in the guest, on a serial port. `box-shell.service` is the other end.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, ensure};
use spool_rig::patience;

/// Begins the line that follows each command's output. The guest also sends one when it has booted.
const END: &str = "@exit ";

pub struct Shell {
    port: BufReader<UnixStream>,
}

impl Shell {
    /// Waits until the guest has booted far enough to take commands.
    pub fn open(port: UnixStream) -> Shell {
        port.set_read_timeout(Some(patience()))
            .expect("set a timeout");
        let mut shell = Shell {
            port: BufReader::new(port),
        };
        shell.read_answer().expect("the guest did not boot");
        shell
    }

    /// Runs a script, which stops at its first failure. Returns both of its outputs, trimmed.
    pub fn run(&mut self, script: &str) -> anyhow::Result<String> {
        let quoted = script.replace('\'', r"'\''");
        let line = format!("sh -ec '{quoted}' </dev/null; printf '\\n{END}%d\\n' $?\n");
        self.port.get_mut().write_all(line.as_bytes())?;
        // A late answer would be taken for that of the next command, so there is no second try.
        let (output, status) = self
            .read_answer()
            .unwrap_or_else(|error| panic!("{script}\ngot no answer: {error:#}"));
        ensure!(status == "0", "it exited with {status}:\n{output}");
        Ok(output)
    }

    fn read_answer(&mut self) -> anyhow::Result<(String, String)> {
        let mut output = String::new();
        loop {
            let line = (&mut self.port)
                .lines()
                .next()
                .context("qemu has ended")??;
            if let Some(status) = line.strip_prefix(END) {
                return Ok((output.trim().to_owned(), status.to_owned()));
            }
            output += &line;
            output.push('\n');
        }
    }
}
