//! All that `spool run` runs, and how it follows a config that changes.

mod changes;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::config::{self, Config};
use crate::fleet::Reporter;
use crate::pipeline::{self, Assembly, Pipeline};
use crate::status::{self, Board};

/// Whatever has not ended by then is as safe to abandon as it is to kill.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

/// Only the holder of the directory's lock may make one.
pub struct Daemon {
    file: PathBuf,
    /// What should run. [`Self::follow_config`] brings the pipelines in line with it.
    config: Config,
    /// With those that have been asked to stop, until they have.
    pipelines: Arc<Mutex<Vec<Pipeline>>>,
    board: Arc<Board>,
    reporter: Reporter,
    runtime: Handle,
}

impl Daemon {
    /// `config` is what `file` held. `take_over` holds for the pipelines that start now.
    pub fn start(
        file: PathBuf,
        config: Config,
        take_over: bool,
        runtime: &Handle,
    ) -> anyhow::Result<Self> {
        let board = Board::new(&config, &file, pipeline::history_bytes(&config));
        let reporter = Reporter::new(board.clone(), runtime.clone());
        let mut daemon = Self {
            file,
            config,
            pipelines: Arc::default(),
            board,
            reporter,
            runtime: runtime.clone(),
        };
        for wanted in &daemon.config.pipelines {
            let started = daemon
                .start_pipeline(wanted, take_over)
                .context("cannot start a thread")?;
            daemon.pipelines.lock().push(started);
        }
        daemon.show_orphans();
        daemon.show_config_findings();
        daemon.board.set_health(Box::new(daemon.health()));
        status::start(&daemon.board, daemon.config.listen, runtime);
        daemon.reporter.follow(&daemon.config);
        Ok(daemon)
    }

    /// Tells whether every thread is alive, whatever the servers do.
    pub fn health(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let pipelines = self.pipelines.clone();
        move || pipelines.lock().iter().all(Pipeline::is_working)
    }

    /// Reads the file again. Call [`Self::follow_config`] after this until it returns true.
    pub fn reload(&mut self) {
        let mut new = match self.read_config() {
            Ok(new) => new,
            Err(error) => {
                tracing::error!(
                    "the reload is refused, and the previous config is still in use: {error}"
                );
                return self.board.refuse_config(error);
            }
        };
        let needs_restart = changes::keep_what_needs_a_restart(&self.config, &mut new);
        let changes = changes::describe(&self.config, &new);
        new.notices
            .iter()
            .for_each(|notice| tracing::info!("{notice}"));
        changes
            .iter()
            .for_each(|change| tracing::info!("reload: {change}"));
        needs_restart
            .iter()
            .for_each(|key| tracing::warn!("reload: the change to {key} needs a restart"));
        if changes.is_empty() && needs_restart.is_empty() {
            tracing::info!("reload: nothing has changed");
        }

        self.config = new;
        for running in self.pipelines.lock().iter() {
            let wanted = self.config.pipeline(running.name());
            if !wanted.is_some_and(|wanted| running.reconfigure(&self.config, wanted)) {
                running.ask_to_stop();
            }
        }
        self.reporter.follow(&self.config);
        self.show_config_findings();
        self.board.show_pending(self.pending());
        self.board.accept_config(
            &self.config,
            pipeline::history_bytes(&self.config),
            changes,
            needs_restart,
        );
    }

    /// Clears away the pipelines that have stopped, and starts those that are wanted. A folder has
    /// one writer, so none starts while its namesake still stops. Returns whether all is as the
    /// config says.
    pub fn follow_config(&mut self) -> anyhow::Result<bool> {
        let has_stopped =
            |pipeline: &mut Pipeline| pipeline.is_stopping() && pipeline.has_stopped();
        let stopped = Vec::from_iter(self.pipelines.lock().extract_if(.., has_stopped));
        for pipeline in &stopped {
            if self.config.pipeline(pipeline.name()).is_none() {
                self.board.remove_monitor(pipeline.name());
            }
        }
        let mut has_changed = !stopped.is_empty();
        for wanted in &self.config.pipelines {
            if !self.has(&wanted.name) {
                let started = self
                    .start_pipeline(wanted, false)
                    .context("cannot start a thread")?;
                self.pipelines.lock().push(started);
                has_changed = true;
            }
        }
        if has_changed {
            self.show_orphans();
            self.show_config_findings();
        }
        let pending = self.pending();
        let is_done = pending.is_empty();
        self.board.show_pending(pending);
        Ok(is_done)
    }

    pub fn stop(self) {
        self.pipelines.lock().iter().for_each(Pipeline::ask_to_stop);
        let deadline = Instant::now() + STOP_PATIENCE;
        while !self.pipelines.lock().iter().all(Pipeline::has_stopped) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        status::stop(&self.board);
    }

    fn read_config(&self) -> Result<Config, String> {
        let new = config::load(&self.file).map_err(|error| error.to_string())?;
        changes::check_none_is_renamed(&self.config, &new)?;
        Ok(new)
    }

    fn show_config_findings(&self) {
        for wanted in self
            .config
            .pipelines
            .iter()
            .filter(|wanted| self.has(&wanted.name))
        {
            let findings = pipeline::doubling_pipelines(&self.config, wanted);
            self.board
                .monitor(&wanted.name, wanted.share_bytes)
                .show_config_findings(&findings);
        }
    }

    fn has(&self, name: &str) -> bool {
        self.pipelines
            .lock()
            .iter()
            .any(|running| running.name() == name)
    }

    /// The pipelines that are not yet as the config says.
    fn pending(&self) -> Vec<String> {
        let wanted = self
            .config
            .pipelines
            .iter()
            .map(|wanted| wanted.name.clone());
        let mut names = Vec::from_iter(wanted.filter(|name| !self.has(name)));
        let pipelines = self.pipelines.lock();
        let changing = pipelines
            .iter()
            .filter(|running| running.is_stopping() || running.is_reconfiguring());
        names.extend(changing.map(|running| running.name().to_owned()));
        names
    }

    fn start_pipeline(&self, wanted: &config::Pipeline, take_over: bool) -> io::Result<Pipeline> {
        let monitor = self.board.monitor(&wanted.name, wanted.share_bytes);
        let assembly = Assembly::new(&self.config, wanted, monitor.clone());
        let started = Pipeline::start(assembly, take_over, &self.runtime)?;
        monitor.attach(started.facts());
        Ok(started)
    }

    fn show_orphans(&self) {
        let mut orphans = pipeline::orphans(&self.config);
        orphans.retain(|(name, _)| !self.has(name));
        for (name, facts) in &orphans {
            let rows = status::count(facts.backlog_rows + facts.dead_rows, "row");
            tracing::warn!(
                "pipeline {name} is not in the config, and holds {rows}. Put it back until it has drained."
            );
        }
        self.board.orphans(orphans);
    }
}
