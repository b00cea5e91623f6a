//! Colour, pipes, and text that would steer a terminal.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use spool_rig::{Answer, Fault, Message, json, wait_until_ok};

use super::{Piped, Site, wait_for_status};
use crate::{plant, spool};

#[track_caller]
fn assert_ends_quietly(Piped(child): &mut Piped, what: &str) {
    let ended = wait_until_ok(&format!("{what} ends"), || {
        child.try_wait().unwrap().ok_or("it still runs")
    });
    let said = io::read_to_string(child.stderr.take().unwrap()).unwrap();
    assert!(
        ended.success() && said.is_empty(),
        "{what} ended with {ended}: {said}"
    );
}

#[test]
fn colour_is_for_a_terminal_that_wants_it_and_a_closed_pipe_is_no_error() {
    let mut site = Site::new();
    site.daemon.start();
    site.publish(2_000);

    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script
            .args(["-qec", r#""$SPOOL" inspect spool"#, "/dev/null"])
            .current_dir(site.daemon.home());
        script
            .env("SPOOL", spool())
            .env("NO_COLOR", no_color)
            .env("TERM", "xterm")
            .env("SHELL", "/bin/sh");
        String::from_utf8(script.stdin(Stdio::null()).output().unwrap().stdout).unwrap()
    };
    assert!(on_terminal("").contains("mSafe.\x1b[0m"));
    for plain in [on_terminal("1"), site.daemon.run(&["inspect"]).stdout] {
        assert!(
            plain.starts_with("default: Safe.") && !plain.contains('\x1b'),
            "{plain:?}"
        );
    }

    for args in [
        "inspect",
        "inspect --json",
        "inspect --watch",
        "dump",
        "dump --follow",
    ] {
        let mut command = site
            .daemon
            .command(&args.split(' ').chain(["spool"]).collect::<Vec<_>>());
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let mut unread = Piped(
            command
                .stdout(writer)
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        assert_ends_quietly(&mut unread, args);
    }

    let mut watch = Piped::start(site.daemon.command(&["inspect", "spool", "--watch"]));
    let mut lines = BufReader::new(watch.0.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.next().unwrap().contains("2,000 rows waiting"));
    site.publish(1);
    assert!(
        lines
            .take(1_000)
            .any(|line| line.contains("2,001 rows waiting"))
    );
    assert_ends_quietly(&mut watch, "inspect --watch");
}

#[test]
fn no_control_character_from_a_publisher_or_a_server_is_printed() {
    const HOSTILE: &str = "\x1b]0;title\x07\x1b[2J\u{9b}31m\u{202e}";
    let mut plant = plant();
    let proxy = plant.proxy();
    plant.daemon.start();
    let refused = Message::new(
        format!("opex.v1.telemetry.{HOSTILE}"),
        json!({"timestamp": HOSTILE}).to_string(),
    );
    plant
        .nats
        .publish([refused.clone().header("Note", HOSTILE)]);
    wait_for_status(&plant.daemon, "/dead_rows", 1);
    proxy.set(Fault::Answer(Answer::exception(500, 9999, HOSTILE)));
    plant.nats.publish([Message {
        payload: HOSTILE.into(),
        ..refused
    }]);
    wait_for_status(&plant.daemon, "/state", "paused");
    wait_for_status(&plant.daemon, "/backlog_rows", 1);

    let commands = ["inspect", "inspect --json", "dump", "dump --dead"];
    let printed = commands.map(|args| {
        plant
            .daemon
            .run(&args.split(' ').collect::<Vec<_>>())
            .stdout
    });
    let served = ["/readyz", "/status.json", "/metrics"].map(|path| plant.daemon.get(path).body);
    for text in printed.iter().chain(&served).chain([&plant.daemon.log()]) {
        assert!(
            text.contains("0;title"),
            "the text is missing from:\n{text}"
        );
        assert!(
            !text.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']),
            "{text:?}"
        );
    }
    assert_eq!(
        plant.daemon.run(&["dump"]).json()["payload"],
        HOSTILE,
        "JSON keeps its meaning"
    );
}

#[test]
fn a_log_that_nobody_reads_stops_neither_intake_nor_the_end() {
    let mut site = super::Site::new();
    let (_unread, pipe) = std::io::pipe().unwrap();
    let mut filler = pipe.try_clone().unwrap();
    std::thread::spawn(move || std::io::copy(&mut std::io::repeat(b'x'), &mut filler));
    let mut command = site.daemon.command(&["run", "--config", "spool.yaml"]);
    let mut daemon = super::Piped(command.stderr(pipe).spawn().unwrap());

    site.publish(100);
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&daemon.0),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    spool_rig::wait_for("its exit code", Some(0), || {
        daemon
            .0
            .try_wait()
            .unwrap()
            .and_then(|status| status.code())
    });
}
