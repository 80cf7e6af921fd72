//! Terminal interaction: progress, prompts and Ctrl-C. Without a TTY, prints plain lines and never prompts.

use std::{
    io::IsTerminal,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use anstream::eprintln;
use console::Term;
use indicatif::{ProgressBar, ProgressState, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{command::GlobalArgs, exit, live, render};
use crate::{
    commands::Operator,
    commands::SecretPrompter,
    model::{Result, Secret},
    report::{Event, JournalEntry, Outcome, Report},
};

/// The [`Operator`] of a command that runs from the command line.
pub struct Terminal {
    globals: GlobalArgs,
    report: Arc<Mutex<Report>>,
    /// The live progress display. Created when the run starts, if stderr is a terminal.
    progress_bar: OnceLock<ProgressBar>,
}

fn lock_report(report: &Mutex<Report>) -> MutexGuard<'_, Report> {
    report.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_interactive() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

impl Terminal {
    pub fn new(globals: GlobalArgs) -> Arc<Self> {
        Arc::new(Self { globals, report: Arc::default(), progress_bar: OnceLock::new() })
    }

    /// Returns a token that the first SIGINT, SIGTERM or SIGHUP cancels. A second signal exits the process.
    pub fn cancel_on_signals(self: &Arc<Self>) -> Result<CancellationToken> {
        let cancel_token = CancellationToken::new();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signal_stream, cancel_token, terminal) =
                (signal(kind)?, cancel_token.clone(), self.clone());
            tokio::spawn(async move {
                while signal_stream.recv().await.is_some() && !cancel_token.is_cancelled() {
                    cancel_token.cancel();
                    let terminal = terminal.clone();
                    // Printing blocks while a prompt has the progress display suspended.
                    tokio::task::spawn_blocking(move || {
                        terminal.print_message(
                            "Waiting for uninterruptible tasks to finish; press Ctrl-C again to exit now",
                        )
                    });
                }
                std::process::exit(exit::INTERRUPTED.into());
            });
        }
        Ok(cancel_token)
    }

    /// Prints a line to stderr, above the progress display.
    pub fn print_message(&self, text: &str) {
        use std::io::Write;
        // Ignore write errors, so that a terminal hangup does not abort the run.
        self.suspend_progress(|| drop(writeln!(anstream::stderr(), "{text}")));
    }

    pub fn clear_progress(&self) {
        self.progress_bar.get().into_iter().for_each(ProgressBar::finish_and_clear);
    }

    /// Hides the progress display while `action` runs.
    fn suspend_progress<T>(&self, action: impl FnOnce() -> T) -> T {
        match self.progress_bar.get().filter(|bar| !bar.is_finished()) {
            Some(bar) => bar.suspend(action),
            None => action(),
        }
    }

    fn start_progress(&self) -> ProgressBar {
        let report = self.report.clone();
        let draw = move |_: &ProgressState, output: &mut dyn std::fmt::Write| {
            let (height, width) = Term::stderr().size();
            let frame = live::render_frame(&lock_report(&report), height.into(), width.into());
            let _ = output.write_str(&if console::colors_enabled_stderr() {
                frame
            } else {
                console::strip_ansi_codes(&frame).into()
            });
        };
        let style = ProgressStyle::with_template("{spinner} {elapsed:>4} {frame}")
            .unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::new_spinner().with_style(style.with_key("frame", draw));
        bar.enable_steady_tick(Duration::from_millis(120));
        bar
    }

    /// Returns the lines to print for `entry`, above the progress display or instead of it.
    fn format_entry(&self, entry: &JournalEntry, report: &Report) -> Vec<String> {
        let elapsed = format!("{:6.1}s", report.seconds());
        let (is_plain, is_verbose) = (self.progress_bar.get().is_none(), self.globals.verbose > 0);
        let get_task_id = |task: &usize| &report.tasks[*task].info.id;
        match &entry.event {
            Event::Started { run, .. } if is_plain => vec![format!("run {run}")],
            Event::Warning { text } => vec![render::format_warning(text)],
            Event::Phase { text } if is_plain => vec![format!("{elapsed} {text}")],
            Event::NodeFailed { node, error } if is_plain => {
                vec![format!("{elapsed} {node}: failed: {}", error.reason)]
            }
            Event::TaskStarted { task } if is_verbose => {
                vec![format!("{elapsed} {}: {}", get_task_id(task), report.tasks[*task].info.title)]
            }
            Event::TaskProgress { task, text, waited_seconds: Some(seconds) } if is_plain => {
                vec![format!("{elapsed} {}: after {seconds} s: {text}", get_task_id(task))]
            }
            Event::TaskOutput { task, text } if is_verbose => {
                text.lines().map(|line| format!("{elapsed} {}: {line}", get_task_id(task))).collect()
            }
            Event::TaskEnded { task, outcome: Outcome::Failed { error, .. } } if is_plain => {
                vec![format!("{elapsed} {}: failed: {}", get_task_id(task), error.reason)]
            }
            Event::TaskEnded { task, outcome: Outcome::Successful { .. } } if is_plain => {
                vec![format!("{elapsed} {}: done", get_task_id(task))]
            }
            _ => Vec::new(),
        }
    }
}

impl SecretPrompter for Terminal {
    fn prompt_secret(&self, prompt: &str) -> Option<Secret> {
        let term = Term::stderr();
        is_interactive().then(|| {
            self.suspend_progress(|| {
                term.write_str(prompt).and_then(|()| term.read_secure_line()).ok().map(Secret::new)
            })
        })?
    }
}

impl Operator for Terminal {
    fn confirm(&self, question: &str, items: &[String]) -> Option<bool> {
        if self.globals.yes {
            return Some(true);
        }
        let prompt_user = || {
            eprintln!("{}", render::format_warning(&format!("{question}, in this order:")));
            items.iter().for_each(|item| eprintln!("  {item}"));
            anstream::eprint!("Go ahead? [y/N] ");
            let mut answer = String::new();
            std::io::stdin().read_line(&mut answer).is_ok()
                && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
        };
        is_interactive().then(|| self.suspend_progress(prompt_user))
    }

    fn on_event(&self, entry: &JournalEntry) {
        if matches!(entry.event, Event::Started { .. })
            && !indicatif::ProgressDrawTarget::stderr().is_hidden()
        {
            self.progress_bar.get_or_init(|| self.start_progress());
        }
        let lines = {
            let mut report = lock_report(&self.report);
            report.apply(entry);
            self.format_entry(entry, &report)
        };
        lines.iter().for_each(|line| self.print_message(line));
    }
}
