//! The log settings that every program shares.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Flatten this into a program's settings and call [`Logging::init`].
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// The least severe level that is logged.
    #[arg(long, env = "SERVAL_LOG_LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,

    /// The form of each line on standard error.
    #[arg(long, env = "SERVAL_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Level {
    // The aliases are Calico's spellings.
    #[value(alias = "fatal", alias = "panic")]
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    /// Installs the process-wide logger.
    pub fn init(&self) {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        // Libraries stay at WARN: their debug output can hold request headers, and so tokens.
        let filter = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("serval", level);
        let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let registry = tracing_subscriber::registry().with(filter);
        match self.log_format {
            Format::Text => registry.with(layer).init(),
            Format::Json => registry.with(layer.json().flatten_event(true)).init(),
        }
    }
}
