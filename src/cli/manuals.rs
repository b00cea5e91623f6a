//! `spool write-manuals`: man pages and shell completions, for whoever makes a package.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Outcome};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "spool"),
    (Shell::Zsh, "zsh/vendor-completions", "_spool"),
    (Shell::Fish, "fish/vendor_completions.d", "spool.fish"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Such as /usr/local/share
    share: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let folder = |name: &str| {
        let dir = args.share.join(name);
        fs::create_dir_all(&dir).map(|()| dir)
    };
    let write = || {
        clap_mangen::generate_to(public_commands(), folder("man/man1")?)?;
        for (shell, dir, file) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut public_commands(), "spool", &mut script);
            fs::write(folder(dir)?.join(file), script)?;
        }
        std::io::Result::Ok(())
    };
    write().with_context(|| format!("cannot write in {}", args.share.display()))?;
    Ok(Outcome::Fine)
}

/// Completions would offer the hidden ones too.
fn public_commands() -> clap::Command {
    let all = Cli::command();
    clap::Command::new("spool")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommands(
            all.get_subcommands()
                .filter(|command| !command.is_hide_set())
                .cloned(),
        )
}
