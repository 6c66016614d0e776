//! Where log lines go, and in what form.

use std::io;

use clap::{
    Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Debug, Args)]
#[command(next_help_heading = "Logging")]
pub struct LogFlags {
    /// The least grave lines to print
    #[arg(long, env = "EXTIP_LOG_LEVEL", global = true, value_name = "LEVEL", default_value = "info", ignore_case = true,
        value_parser = PossibleValuesParser::new(["error", "warn", "info", "debug", "trace"]).try_map(|level| level.parse::<Level>()))]
    log_level: Level,
    /// The form of each line
    #[arg(
        long,
        env = "EXTIP_LOG_FORMAT",
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogFlags {
    pub fn start_logging(&self) {
        // Libraries log each failed request, which we report once ourselves.
        let libraries = (self.log_level == Level::TRACE).then_some(Level::DEBUG);
        let targets = Targets::new().with_target("extip", self.log_level).with_default(libraries);
        let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        let logger = tracing_subscriber::registry().with(targets);
        match self.log_format {
            LogFormat::Text => logger.with(lines).init(),
            LogFormat::Json => logger.with(lines.json().flatten_event(true)).init(),
        }
    }
}
