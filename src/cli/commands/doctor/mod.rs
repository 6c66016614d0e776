//! `extip doctor`: looks at a node and its cluster, changes nothing, and says what to fix.

mod cluster;
mod facts;
mod node;
mod permissions;
mod platform;
mod rivals;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use serde::Serialize;

use super::output::{self, Cell, Table, Tone};
use crate::{
    cli::{Cli, DoctorFlags},
    model::Name,
};
use facts::Facts;

/// A check returns what is amiss, or else one finding that says what it found in order.
type Check = fn(&Facts) -> Vec<Finding>;

const CHECKS: [(&str, Check); 15] = [
    ("capabilities", node::capabilities),
    ("kernel", node::kernel),
    ("interface", node::interfaces),
    ("ipvs", platform::ipvs),
    ("cni", platform::cni),
    ("subnets", node::shared_subnets),
    ("rp-filter", node::reverse_path),
    ("api-server", cluster::api_server),
    ("rbac", permissions::check),
    ("agent", cluster::agent),
    ("echo", cluster::echo),
    ("no-subnet", cluster::subnets),
    ("rivals", rivals::check),
    ("node-address", cluster::node_addresses),
    ("kubernetes", cluster::version),
];

#[derive(Serialize)]
struct Diagnosis<'a> {
    node: &'a Name,
    findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    result: Verdict,
    message: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// It could not be checked.
    Skip,
    Warn,
    Fail,
}

pub async fn run(cli: &Cli, flags: &DoctorFlags) -> anyhow::Result<ExitCode> {
    let facts = Facts::gather(cli, flags).await?;
    let diagnosis = Diagnosis { node: &facts.node, findings: examine(&facts) };
    if flags.output.is_json() {
        output::print_json(&diagnosis)?;
    } else {
        output::print(&diagnosis.render(output::wants_colour()))?;
    }
    Ok(if diagnosis.count(Verdict::Fail) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(facts: &Facts) -> Vec<Finding> {
    let named = |(check, look): (_, Check)| look(facts).into_iter().map(move |finding| Finding { check, ..finding });
    CHECKS.into_iter().flat_map(named).collect()
}

impl Diagnosis<'_> {
    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.result == verdict).count()
    }

    fn render(&self, colour: bool) -> String {
        let mut table = Table::default();
        for Finding { check, result, message, fix } in &self.findings {
            let verdict = match result {
                Verdict::Ok => Cell::toned("ok", Tone::Good),
                Verdict::Skip => Cell::plain("skip"),
                Verdict::Warn => Cell::toned("WARN", Tone::Doubtful),
                Verdict::Fail => Cell::toned("FAIL", Tone::Bad),
            };
            table.add([verdict, Cell::plain(check), Cell::plain(message)]);
            if let Some(fix) = fix {
                table.add([Cell::plain(""), Cell::plain(""), Cell::plain(format!("fix: {fix}"))]);
            }
        }
        let counted = |verdict, noun: &str| match self.count(verdict) {
            0 => format!("no {noun}s"),
            1 => format!("1 {noun}"),
            count => format!("{count} {noun}s"),
        };
        let (failures, warnings) = (counted(Verdict::Fail, "failure"), counted(Verdict::Warn, "warning"));
        format!("{}\n{}: {failures}, {warnings}\n", table.render(0, colour), self.node)
    }
}

impl Finding {
    fn ok(message: impl Into<String>) -> Self {
        Finding { check: "", result: Verdict::Ok, message: message.into(), fix: None }
    }

    fn skip(message: impl Into<String>) -> Self {
        Finding { result: Verdict::Skip, ..Finding::ok(message) }
    }

    fn warn(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Finding { result: Verdict::Warn, fix: Some(fix.into()), ..Finding::ok(message) }
    }

    fn fail(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Finding { result: Verdict::Fail, ..Finding::warn(message, fix) }
    }
}

fn or_ok(findings: impl IntoIterator<Item = Finding>, otherwise: impl Into<String>) -> Vec<Finding> {
    let findings = Vec::from_iter(findings);
    if findings.is_empty() { vec![Finding::ok(otherwise)] } else { findings }
}
