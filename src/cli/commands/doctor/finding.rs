//! The result of one check.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct CheckResult {
    pub check: &'static str,
    pub result: Severity,
    pub message: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// It could not be checked.
    Skip,
    Warn,
    Fail,
}

impl CheckResult {
    pub fn ok(message: impl Into<String>) -> Self {
        CheckResult { check: "", result: Severity::Ok, message: message.into(), fix: None }
    }

    pub fn skip(message: impl Into<String>) -> Self {
        CheckResult { result: Severity::Skip, ..CheckResult::ok(message) }
    }

    pub fn warn(message: impl Into<String>, fix: impl Into<String>) -> Self {
        CheckResult { result: Severity::Warn, fix: Some(fix.into()), ..CheckResult::ok(message) }
    }

    pub fn fail(message: impl Into<String>, fix: impl Into<String>) -> Self {
        CheckResult { result: Severity::Fail, ..CheckResult::warn(message, fix) }
    }
}

pub fn or_ok(findings: impl IntoIterator<Item = CheckResult>, otherwise: impl Into<String>) -> Vec<CheckResult> {
    let findings = Vec::from_iter(findings);
    if findings.is_empty() { vec![CheckResult::ok(otherwise)] } else { findings }
}
