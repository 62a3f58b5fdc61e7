//! The node's own log, on standard error. A slow reader loses lines; it never slows the node.

use std::io::IsTerminal;
use std::sync::OnceLock;

use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{Log, LogFormat, LogLevel};

const BACKLOG: usize = 4096;

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

pub fn dropped_lines() -> u64 {
    DROPPED.get().map_or(0, |dropped| dropped.dropped_lines() as u64)
}

/// Dropping the result writes out the lines that are still waiting.
pub fn start(settings: &Log) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(BACKLOG)
        .thread_name("log")
        .finish(std::io::stderr());
    DROPPED.get_or_init(|| writer.error_counter());
    let level = match settings.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    let output = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let output = match settings.format {
        LogFormat::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => output.json().flatten_event(true).boxed(),
    };
    // Libraries stay silent at every level: they would log URLs and commands that hold secrets.
    let only_ours = Targets::new().with_target("levee", level);
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(output).with(only_ours),
    );
    guard
}
